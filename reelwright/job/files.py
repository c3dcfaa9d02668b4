"""Jobs as users save them: presets and batch files."""

import os
import reprlib
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from reelwright.job.documents import blaming, check_count, read_document, without_version
from reelwright.job.options import Job, layered
from reelwright.job.schema import suggest
from shared.errors import UserError
from shared.files import exists, is_file
from shared.folders import DEFAULTS, config_folder, user_path
from shared.memo import remembered

VERSION = 1
_STRUCTURED = (".json", ".toml")


def preset_files() -> dict[str, Path]:
    """By name. The user's own presets win over the bundled ones."""
    paths = [path for root in (DEFAULTS, config_folder()) for path in sorted((root / "presets").glob("[!.]*"))]
    return {path.stem.lower(): path for path in paths if path.suffix.lower() in _STRUCTURED}


@remembered
def read_preset(name: str) -> tuple[Job, str]:
    """The preset's options and its description."""
    known = preset_files()
    path = known.get(name.lower()) or user_path(name)
    if not is_file(path):
        raise UserError(f'preset "{name}" is not a known name or a file. {suggest(name, known)}')
    with blaming(path):
        document = read_document(path)
        job = parse_entry(document, path.parent)
        if job.preset:
            raise UserError("A preset cannot name another preset. Copy its options instead.")
    return job, str(document.get("description", ""))


def parse_entry(entry: Any, folder: Path, flags: Job | None = None) -> Job:
    """Parses one job from a file, with the command line's `flags` layered over it.

    The entry's relative paths start at `folder`, where its file lies. Those of the flags are left as they are.
    """
    overrides = {key: value for key, value in flags or Job() if value is not None}
    merged = layered(without_version(entry, VERSION), overrides)
    values = {key: value for key, value in merged.items() if key not in overrides}
    values.pop("description", None)
    if isinstance(model := values.get("model"), str):
        values["model"] = _beside(folder, model, _model_ids)
    if isinstance(preset := values.get("preset"), str):
        values["preset"] = _beside(folder, preset, preset_files)
    job = Job.parse(values)
    loras = {lora.path for lora in job.loras or ()}  # which may be names in the LoRA folders
    placed = job.with_paths(lambda name: _beside(folder, name, list) if name in loras else _under(folder, name))
    return placed.model_copy(update=overrides)


def jobs_in(document: Any) -> list[Any]:
    """A batch file's jobs, not yet validated, so that a bad one need not spoil the others."""
    if isinstance(document, list):
        return document
    if not isinstance(document, dict) or "jobs" not in document:
        return [document]
    common = without_version(document, VERSION)
    if not isinstance(jobs := common.pop("jobs"), list):
        raise UserError('"jobs" must be a list. In TOML, start each job with [[jobs]].')
    check_count(len(jobs))
    return [common | job if isinstance(job, dict) else job for job in jobs]


def sweep_of(entry: Any, flags: Job) -> dict[str, list[Any]]:
    """The values that multiply an entry, by key. A flag fixes its key."""
    sweep = entry.get("sweep") if isinstance(entry, dict) else None
    if sweep is None:
        return {}
    if not isinstance(sweep, dict) or not all(isinstance(values, list) and values for values in sweep.values()):
        raise UserError('sweep needs a list of values for each key. Write it like {"steps": [10, 20]}.')
    if unknown := [key for key in sweep if key not in Job.model_fields]:
        raise UserError(f"sweep: Unknown key {reprlib.repr(unknown[0])}. {suggest(unknown[0], Job.model_fields)}")
    return {key: values for key, values in sweep.items() if getattr(flags, key) is None}


def _model_ids() -> list[str]:
    return [path.stem for path in (DEFAULTS / "models").glob("*.json")]


def _under(folder: Path, name: str) -> Path:
    return folder.absolute() / os.path.expanduser(name)  # noqa: PTH111 (pathlib raises on an unknown "~name")


def _beside(folder: Path, name: str, known: Callable[[], Collection[str]]) -> str:
    path = _under(folder, name.strip())
    is_path = name.strip() and exists(path) and name.strip().lower() not in known()
    return str(path) if is_path else name
