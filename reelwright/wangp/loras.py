"""Imports LoRAs and their multipliers.

Spaces separate the LoRAs' multipliers. Within one, ";" separates the phases and "," the steps, as in "1,0.5;0".
"""

import math
import reprlib
from itertools import zip_longest
from pathlib import Path
from typing import Any

from reelwright.catalogue.expert_files import named_expert
from reelwright.job.documents import lines_of
from reelwright.job.files import read_preset
from reelwright.job.values import MAX_LORAS
from reelwright.wangp.finetunes import Choice
from reelwright.wangp.options import WangpOptions
from reelwright.wangp.phases import Phases
from reelwright.wangp.places import Places, is_url, local_name
from reelwright.wangp.report import ImportReport
from shared.errors import UserError

# Where earlier versions of WanGP kept LoRAs.
_OLDER_FOLDERS = ("loras", "loras_i2v", "loras/1.3B", "loras/5B", "loras/14B")


def read_loras(
    options: WangpOptions, choice: Choice, phases: Phases, places: Places, report: ImportReport
) -> list[dict[str, Any]]:
    """The job's LoRA entries: a finetune's own first, then the task's."""
    if len(choice.loras) + len(options.activated_loras) > MAX_LORAS:
        raise UserError(f"There are more LoRAs than the limit of {MAX_LORAS}. Remove some.")
    groups = [
        ("model.loras", choice.loras, "model.loras_multipliers", choice.multipliers),
        ("activated_loras", options.activated_loras, "loras_multipliers", options.loras_multipliers),
    ]
    loras = []
    for key, names, multipliers_key, multipliers in groups:
        for name, multiplier in zip_longest(map(str, names), _split(multipliers)[: len(names)], fillvalue="1"):
            found = places.find(name, f"loras/{choice.architecture.lora_folder}", *_OLDER_FOLDERS)
            on_hub = None if found else _svi_lora(local_name(name))
            if is_url(name) and not (found or on_hub):
                report.changed(key, f'{name} is not downloaded, but looked for as "{local_name(name)}".')
            report.applied(key, multipliers_key)
            file = on_hub or {"path": str(found or local_name(name))}
            strengths = _strengths(multiplier, phases, options)
            if ";" in multiplier and phases.first_low is not None and named_expert(Path(file["path"])):
                strengths = _with_stated_experts(strengths, phases)
            loras += [file | strength for strength in strengths]
    return loras


def _svi_lora(name: str) -> dict[str, Any] | None:
    """Where the preset svi gets the LoRA of this name, if it is one of its two."""
    loras = read_preset("svi")[0].loras or ()
    lora = next((lora for lora in loras if lora.repo and Path(lora.path).name == name), None)
    return lora.model_dump(include={"repo", "path", "bytes"}) if lora else None


def _split(multipliers: Any) -> list[str]:
    """Splits the multipliers into one string for each LoRA. Lines that start with # are comments."""
    if isinstance(multipliers, list):
        return [str(multiplier) for multiplier in multipliers]
    lines = [line for line in lines_of(str(multipliers)) if not line.startswith("#")]
    return " ".join(lines).replace("|", " ").split()


def _strengths(multiplier: str, phases: Phases, options: WangpOptions) -> list[dict[str, Any]]:
    """The `strength` and `expert` of each entry for one LoRA. There are two if each expert has its own strength."""
    by_phase = [_values(part, multiplier) for part in multiplier.split(";")]
    if len(by_phase) == 1:
        return [{"strength": by_phase[0]}]
    if len(by_phase) > phases.count:
        raise UserError(
            f'The multiplier "{multiplier[:40]}" has {len(by_phase)} phases, but guidance_phases is {phases.count}.'
        )
    if len(by_phase) < phases.count:
        # Two parts for three phases: the middle phase takes the values of the expert that runs it.
        by_phase.insert(1, by_phase[0] if options.model_switch_phase == 2 else by_phase[1])
    by_step = []
    for phase, values in enumerate(by_phase):
        by_step += _spread(values, phases.of_step.count(phase))
    if phases.first_low is None:
        return [{"strength": by_step}]

    high = {value for values in by_phase[: phases.first_low] for value in values}
    low = {value for values in by_phase[phases.first_low :] for value in values}
    if len(high) == len(low) == 1:
        by_expert = {None: high} if high == low else {"high": high, "low": low}
        return [{"strength": [*values], "expert": expert} for expert, values in by_expert.items() if values != {0}]
    if low == {0}:
        return [{"strength": by_step, "expert": "high"}]
    return [{"strength": by_step, "expert": "low" if high == {0} else None}]


def _with_stated_experts(entries: list[dict[str, Any]], phases: Phases) -> list[dict[str, Any]]:
    """Splits an entry for both experts into one for each, so that the file's name cannot overrule its multiplier."""
    if len(entries) != 1 or entries[0]["expert"]:
        return entries
    high = low = entries[0]["strength"]
    if len(high) > 1:  # one strength for each step
        high = [value if step < phases.high_steps else 0 for step, value in enumerate(high)]
        low = [0 if step < phases.high_steps else value for step, value in enumerate(low)]
    return [{"strength": high, "expert": "high"}, {"strength": low, "expert": "low"}]


def _values(part: str, multiplier: str) -> list[float]:
    """The numbers in one phase's part of a multiplier."""
    try:
        values = [float(value) for value in part.split(",")]
    except ValueError:
        values = [math.nan]
    if not all(map(math.isfinite, values)):
        raise UserError(f"The multiplier {reprlib.repr(multiplier)} is not made of numbers. Write it like 0.8 or 1;0.")
    return values


def _spread(values: list[float], steps: int) -> list[float]:
    """One value for each step, with the values spread evenly over the steps."""
    return [values[step * len(values) // steps] for step in range(steps)]
