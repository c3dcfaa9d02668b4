"""Imports the guidance options (NAG, CFG-Zero*, skip-layer guidance) and the template of the output's name."""

import re
from typing import Any

from reelwright.wangp.options import WangpOptions
from reelwright.wangp.report import ImportReport
from shared.errors import UserError

_FIXED_NAG = {"NAG_tau": 2.5, "NAG_alpha": 0.25}
# WanGP's name for each field of a file name, and ours.
_NAME_FIELDS = {
    "seed": "seed",
    "resolution": "size",
    "steps": "steps",
    "num_inference_steps": "steps",
    "frames": "frames",
    "video_length": "frames",
    "cfg": "guidance",
    "guidance_scale": "guidance",
    "flow_shift": "shift",
    "prompt": "prompt",
    "date": "date",
}
_DATE_PARTS = {
    "%": "%%",
    "YYYY": "%Y",
    "YY": "%y",
    "MM": "%m",
    "DD": "%d",
    "HH": "%H",
    "hh": "%I",
    "mm": "%M",
    "ss": "%S",
}


def guidance_keys(options: WangpOptions, report: ImportReport) -> dict[str, Any]:
    """The job keys for NAG, CFG-Zero* and skip-layer guidance."""
    keys: dict[str, Any] = {}
    if options.NAG_scale > 1:
        keys["nag_scale"] = options.NAG_scale
        report.applied("NAG_scale")
        for key, ours in _FIXED_NAG.items():
            report.applied(key)
            if (theirs := getattr(options, key)) != ours:
                report.changed(key, f"{theirs:g} became {ours:g}, which is fixed here.")
    if options.cfg_star_switch:
        keys["cfg_zero_star"] = True
        report.applied("cfg_star_switch")
        if options.cfg_zero_step >= 0:
            report.changed("cfg_zero_step", "the first steps are rescaled like the rest. WanGP runs plain CFG on them.")
    start = options.perturbation_start_perc
    end = options.perturbation_end_perc
    if options.perturbation_switch == 1 and start < end:
        keys |= {"skip_layers": options.perturbation_layers, "skip_span": (start / 100, end / 100)}
        report.applied("perturbation_switch", "perturbation_layers", "perturbation_start_perc", "perturbation_end_perc")
    elif options.perturbation_switch not in (0, 1):
        report.unsupported("perturbation_switch", "only the skipping of whole blocks (1) is offered.")
    return keys


def name_template(template: str) -> str:
    """Translates WanGP's `output_filename`, whose fields look like {seed} or {date(YYYY)}, into our template."""
    return re.sub(r"\{([^{}()]*)(?:\(([^{}()]*)\))?\}", lambda match: _field(match[1], match[2]), template)


def _field(name: str, argument: str | None) -> str:
    """One field of the template, in our spelling."""
    if name not in _NAME_FIELDS:
        raise UserError(f"output_filename: {{{name[:40]}}} is unknown. Choose from: {', '.join(_NAME_FIELDS)}.")
    if name == "date" and argument:
        argument = re.sub("|".join(_DATE_PARTS), lambda part: _DATE_PARTS[part[0]], argument)
    elif name == "date":
        argument = "%Y-%m-%d-%Hh%Mm%Ss"
    field = f"{_NAME_FIELDS[name]}:{argument}" if argument else _NAME_FIELDS[name]
    return "{" + field + "}"
