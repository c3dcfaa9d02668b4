"""LoRAs and their multipliers."""

import math
import reprlib
from itertools import zip_longest
from typing import Any

from reelwright.job.documents import lines_of
from reelwright.job.options import MAX_LORAS
from reelwright.wangp.model import Choice
from reelwright.wangp.options import WangpOptions
from reelwright.wangp.phases import Phases
from reelwright.wangp.places import Places, is_url, local_name
from reelwright.wangp.report import ImportReport
from shared.errors import UserError

_OLDER_FOLDERS = ("loras", "loras_i2v", "loras/1.3B", "loras/5B", "loras/14B")


def read_loras(
    options: WangpOptions, choice: Choice, phases: Phases, places: Places, report: ImportReport
) -> list[dict[str, Any]]:
    if len(choice.loras) + len(options.activated_loras) > MAX_LORAS:
        raise UserError(f"There are more LoRAs than the limit of {MAX_LORAS}. Remove some.")
    groups = {
        "model.loras": (choice.loras, choice.multipliers),
        "activated_loras": (options.activated_loras, options.loras_multipliers),
    }
    loras = []
    for key, (names, multipliers) in groups.items():
        for name, token in zip_longest(map(str, names), _tokens(multipliers)[: len(names)], fillvalue="1"):
            found = places.find(name, f"loras/{choice.architecture.lora_folder}", *_OLDER_FOLDERS)
            if is_url(name) and not found:
                report.changed(key, f'{name} is not downloaded, but looked for as "{local_name(name)}".')
            report.applied(key, f"{key.removesuffix('activated_loras') or 'loras'}_multipliers")
            loras += [{"path": str(found or local_name(name))} | use for use in _uses(token, phases, options)]
    return loras


def _tokens(multipliers: Any) -> list[str]:
    if isinstance(multipliers, list):
        return [str(token) for token in multipliers]
    return " ".join(line for line in lines_of(str(multipliers)) if not line.startswith("#")).replace("|", " ").split()


def _uses(token: str, phases: Phases, options: WangpOptions) -> list[dict[str, Any]]:
    """A strength for the whole run, one for each expert, or failing that one for each step."""
    parts = [_values(part, token) for part in token.split(";")]
    if len(parts) == 1:
        return [{"strength": parts[0]}]
    if len(parts) > phases.count:
        raise UserError(
            f'The multiplier "{token[:40]}" has {len(parts)} phases, but guidance_phases is {phases.count}.'
        )
    if len(parts) < phases.count:
        parts.insert(1, parts[0] if options.model_switch_phase == 2 else parts[1])
    steps = [value for phase, part in enumerate(parts) for value in _spread(part, phases.of_step.count(phase))]
    if phases.first_low is None:
        return [{"strength": steps}]
    high, low = (
        {value for part in some for value in part} for some in (parts[: phases.first_low], parts[phases.first_low :])
    )
    if len(high) == len(low) == 1:
        by_expert = {None: high} if high == low else {"high": high, "low": low}
        return [{"strength": [*value], "expert": expert} for expert, value in by_expert.items() if value != {0}]
    return [{"strength": steps, "expert": "high" if low == {0} else "low" if high == {0} else None}]


def _values(part: str, token: str) -> list[float]:
    try:
        values = [float(value) for value in part.split(",")]
    except ValueError:
        values = [math.nan]
    if not all(map(math.isfinite, values)):
        raise UserError(f"The multiplier {reprlib.repr(token)} is not made of numbers. Write it like 0.8 or 1;0.")
    return values


def _spread(values: list[float], steps: int) -> list[float]:
    return [values[step * len(values) // steps] for step in range(steps)]
