"""Output names from the job key `name`, a template such as `{model}_{seed}_{prompt:20}`."""

import re
from collections.abc import Mapping
from datetime import datetime
from pathlib import PurePath
from typing import Any

from reelwright.job.frame_counts import FrameCounts
from reelwright.job.options import PROMPTS, ResolvedJob
from reelwright.job.schema import suggest
from reelwright.job.shots import unpacked
from reelwright.job.values import MAX_NAME
from shared.errors import UserError
from shared.media.names import safe_name, unique_name

_FIELD = re.compile(r"\{([^{}:]*)(?::([^{}]*))?\}")
_TIMES = {"date": "%Y-%m-%d", "time": "%H%M%S"}
_PROSE_LENGTH = 50  # by default, so that a long prompt does not push out the fields after it
_TIME_AND_PROMPT = "{date:%Y%m%d}-{time}_{prompt:40}"


def output_name(job: ResolvedJob) -> str:
    """The name of the job's video, without its extension."""
    if not job.name:
        return unique_name(job.prompt)
    if re.search(r"[{}]", _FIELD.sub("", job.name)):
        raise UserError(f'name "{job.name}" has an unmatched brace. Write a field like {{seed}} or {{prompt:20}}.')
    template = _without_extension(job.name)
    return safe_name(_FIELD.sub(lambda field: _fill(job, field[1].strip().lower(), field[2]), template))


def naming(template: str | None, labels: Mapping[str, str]) -> str | None:
    """The template, followed by each label that it has no field for, as in "boat_steps-4"."""
    fields = {field[1].strip().lower() for field in _FIELD.finditer(template or "")}
    if "seed" in fields:
        fields.add("repeat")
    parts = [f"_{key.removeprefix('loras.')}-{text}" for key, text in labels.items() if key not in (*fields, "name")]
    if not parts:
        return template
    start = _without_extension(template or _TIME_AND_PROMPT)
    return (start + re.sub(r"[{}]", "", "".join(parts)))[:MAX_NAME]


def _without_extension(template: str) -> str:
    return re.sub(r"\.mp4$", "", template, flags=re.IGNORECASE)


def _fill(job: ResolvedJob, key: str, form: str | None) -> str:
    """The text for one field of a template, written `{key}` or `{key:form}`."""
    if key in _TIMES:
        try:
            return datetime.now().strftime(form or _TIMES[key])
        except ValueError as error:
            raise UserError(f'name: "{form}" is not a date format. Write it like {{date:%Y%m%d}}.') from error
    known = [field for field in ResolvedJob.model_fields if field != "name"]
    if key not in known:
        raise UserError(f"name: {{{key}}} is not a field. {suggest(key, [*known, *_TIMES])}")
    if form is not None and not re.fullmatch(r"[0-9]{1,4}", form):
        raise UserError(f'name: "{form}" is not a number of characters. Write it like {{{key}:20}}.')
    is_prose = key in PROMPTS
    text = _text(_value(job, key), is_prose)
    if form:
        return text[: int(form)]
    return text[:_PROSE_LENGTH] if is_prose else text


def _value(job: ResolvedJob, key: str) -> Any:
    """What a field stands for. `shots` is their number, and `seconds` the length that the job makes."""
    if key == "shots":
        return len(job.shots or ()) or 1
    if key == "seconds":
        return round(sum(len(take.kept) for take in unpacked(job, FrameCounts())) / job.fps, 2)
    return getattr(job, key)


def _text(value: Any, is_prose: bool) -> str:
    """An option's value as part of a name. A file gives its name without the folder and the extension."""
    if isinstance(value, list | tuple):
        return "+".join(_text(item, is_prose) for item in value)
    if isinstance(value, float):
        return f"{value:g}"
    if value is None:
        return ""
    text = str(getattr(value, "path", value))  # a LoRA stands for its file
    is_path = not is_prose and PurePath(text).is_absolute()
    return PurePath(text).stem if is_path else text
