"""One job as many: a sweep tries every combination of some keys' values, and `repeat` tries several seeds."""

import csv
import json
import math
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from pathlib import PureWindowsPath
from typing import Any

from reelwright.job.documents import check_count
from reelwright.job.files import asked_for, layered_loras
from reelwright.job.lora import Lora
from reelwright.job.options import LENGTHS, Job
from reelwright.job.schema import suggest
from reelwright.job.values import DRAWN_SEED, MAX_SEED
from shared.errors import UserError

Sweep = dict[str, list[Any]]  # the values to try, by key
_STRENGTH_OF = "loras."  # followed by a LoRA's name or number, it is a key that only sweeps have
_ALIASES = {"lora": "loras", "reference_image": "reference_images", "window_prompt": "window_prompts"}
_LONGEST_VALUE = 40  # in a label


def sweep_of(entry: Any, flags: Job) -> Sweep:
    """The sweep of a batch file's entry. A key that a flag sets is not swept."""
    sweep = entry.get("sweep") if isinstance(entry, dict) else None
    if sweep is None:
        return {}
    if isinstance(sweep, dict) and isinstance(strengths := sweep.get("loras"), dict):  # TOML nests loras.style
        sweep = {key: values for key, values in sweep.items() if key != "loras"}
        sweep |= {_STRENGTH_OF + name: values for name, values in strengths.items()}
    if not isinstance(sweep, dict) or not all(isinstance(values, list) and values for values in sweep.values()):
        raise UserError('sweep needs a list of values for each key. Write it like {"steps": [10, 20]}.')
    for key in sweep:
        _check_key(key)
    return {key: values for key, values in sweep.items() if not _is_fixed(key, flags)}


def parse_sweeps(texts: Iterable[str], flags: Job) -> Sweep:
    """The sweep that `--sweep KEY=A,B` flags ask for. Every value is validated."""
    sweep: Sweep = {}
    for text in texts:
        written, _, listed = text.partition("=")
        key = _spelt_as_key(written)
        if not listed.strip(' ,"'):
            raise UserError(f"sweep: {reprlib.repr(text)} lists no values. Write it like steps=4,8.")
        _check_key(key)
        if key in sweep or _is_fixed(key, flags):
            raise UserError(f"sweep: {key} is given twice. Remove one.")
        # A stray comma adds no value. For negative_prompt a blank is one, and stands for the default.
        sweep[key] = [value for value in _values(listed) if value != "" or key == "negative_prompt"]
    check_count(size_of(sweep))
    for key, values in sweep.items():
        for value in values:
            if is_strength(key):
                Lora.parse({"path": key, "strength": value})
            else:
                Job.parse({key: value})
    return sweep


def size_of(sweep: Sweep) -> int:
    return math.prod(len(values) for values in sweep.values())


def combinations(sweep: Sweep) -> list[dict[str, Any]]:
    """Each combination of the values. The last key changes fastest, and an empty sweep has one combination."""
    return [dict(zip(sweep, values, strict=True)) for values in product(*sweep.values())]


def varying(combination: Mapping[str, Any], sweep: Sweep) -> dict[str, Any]:
    """The part of a combination in which it differs from others."""
    return {key: value for key, value in combination.items() if len(sweep[key]) > 1}


def is_strength(key: str) -> bool:
    return key.startswith(_STRENGTH_OF)


def job_keys(combination: Mapping[str, Any]) -> dict[str, Any]:
    """A combination without the strengths of LoRAs, which `with_strengths` applies."""
    return {key: value for key, value in combination.items() if not is_strength(key)}


def with_keys(job: Job, combination: Mapping[str, Any]) -> Job:
    """The job with a combination's job keys in place of its own."""
    swept = Job.parse(keys := job_keys(combination))
    if swept.frames or swept.seconds:
        job = job.model_copy(update=dict.fromkeys(LENGTHS))
    return job.model_copy(update={key: getattr(swept, key) for key in keys})


def with_strengths(job: Job, combination: Mapping[str, Any]) -> Job:
    """The job with a combination's strengths on its LoRAs, or on those of its presets."""
    for key in filter(is_strength, combination):
        loras = layered_loras(job)
        path = _lora_path(key, loras)
        own = list(job.loras or ())
        if all(lora.path != path for lora in own):
            own += [lora for lora in loras if lora.path == path]
        entries = [lora.model_dump() | ({"strength": combination[key]} if lora.path == path else {}) for lora in own]
        job = job.model_copy(update={"loras": Job.parse({"loras": entries}).loras})
    return job


def repeated(job: Job) -> list[Job]:
    """The jobs that `repeat` asks for. A given seed counts up, and otherwise each job draws its own."""
    asked = asked_for(job)
    if (count := asked.get("repeat", 1)) == 1:
        return [job]
    once = job.model_copy(update={"repeat": 1})
    if (seed := asked.get("seed", DRAWN_SEED)) == DRAWN_SEED:
        return [once.model_copy(update={"seed": DRAWN_SEED})] * count
    return [once.model_copy(update={"seed": (seed + number) % (MAX_SEED + 1)}) for number in range(count)]


def labels_of(combination: Mapping[str, Any]) -> dict[str, str]:
    """A combination's values as short text. A file is given by its name alone."""
    return {key: _label(key, value)[:_LONGEST_VALUE] for key, value in combination.items()}


def in_words(labels: Mapping[str, str]) -> str:
    """Labels as in "steps 4, guidance 1"."""
    return ", ".join(f"{key} {value}" for key, value in labels.items())


def _label(key: str, value: Any) -> str:
    if isinstance(value, list | tuple):
        return "+".join(_label(key, item) for item in value) or "none"
    if isinstance(value, dict):
        return ":".join(_label(key, item) for item in value.values())
    if isinstance(value, str) and "prompt" not in key and key != "shots":
        return PureWindowsPath(value).name.replace(".safetensors", "") or "none"  # this splits at either slash
    return f"{value:g}" if isinstance(value, float) else str(value)


def _spelt_as_key(text: str) -> str:
    """A key that may be spelt as its flag is, like negative-prompt or lora.style."""
    key, dot, lora = text.strip().partition(".")
    key = key.lower().replace("-", "_")
    return _ALIASES.get(key, key) + dot + lora


def _check_key(key: str) -> None:
    if key == "repeat":
        raise UserError("sweep: repeat is a number of jobs, and cannot be swept. Give it one value.")
    if key not in Job.model_fields and not (is_strength(key) and key != _STRENGTH_OF):
        raise UserError(f"sweep: Unknown key {reprlib.repr(key)}. {suggest(key, Job.model_fields)}")


def _is_fixed(key: str, flags: Job) -> bool:
    return any(getattr(flags, same, None) is not None for same in (LENGTHS if key in LENGTHS else [key]))


def _values(text: str) -> list[Any]:
    """The values of one flag: a JSON list, or text split at the commas outside double quotes."""
    try:
        if text.lstrip().startswith("[") and isinstance(values := json.loads(text), list) and values:
            return values
        [cells] = csv.reader([text], skipinitialspace=True, strict=True)
    except (ValueError, RecursionError, csv.Error) as error:
        raise UserError(
            f"sweep: {reprlib.repr(text)} is not a list. Write it like 4,8, or as JSON like [[3.5,1],[1,1]]."
        ) from error
    return [cell.strip() for cell in cells]


def _lora_path(key: str, loras: Sequence[Lora]) -> str:
    """The one LoRA that a key means: by its number from 1, or by all or part of its file's name."""
    wanted = key.removeprefix(_STRENGTH_OF).lower()
    paths = list(dict.fromkeys(lora.path for lora in loras))
    if not paths:
        raise UserError(f"sweep: {key} is a LoRA's strength, but the job has no LoRA. Add it with --lora.")
    names = {path: PureWindowsPath(path.lower()).name for path in paths}
    matches = (
        [path for number, path in enumerate(paths, start=1) if str(number) == wanted]
        or [path for path in paths if wanted in (names[path], names[path].removesuffix(".safetensors"))]
        or [path for path in paths if wanted in names[path] and not wanted.isdecimal()]
    )
    if len(matches) != 1:
        listed = ", ".join(f"loras.{number} ({names[path]})" for number, path in enumerate(paths, start=1))
        raise UserError(f"sweep: {key} matches {len(matches)} of the job's LoRAs. Choose from: {listed}.")
    return matches[0]
