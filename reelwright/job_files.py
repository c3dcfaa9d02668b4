"""Jobs as users save them: presets and batch files."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from reelwright.documents import blaming, read_document, read_text, without_version
from reelwright.folders import DEFAULTS, config_folder, user_path
from reelwright.job import Job
from reelwright.schema import suggest
from shared.errors import UserError

VERSION = 1
MAX_JOBS = 10_000
_STRUCTURED = (".json", ".toml")


def preset_files() -> dict[str, Path]:
    """By name. The user's own presets win over the bundled ones."""
    paths = [path for root in (DEFAULTS, config_folder()) for path in sorted((root / "presets").glob("[!.]*"))]
    return {path.stem.lower(): path for path in paths if path.suffix.lower() in _STRUCTURED}


def read_preset(name: str) -> tuple[Job, str]:
    """The preset's options and its description."""
    known = preset_files()
    path = known.get(name.lower()) or user_path(name)
    if not os.path.isfile(path):  # noqa: PTH113 (pathlib raises on a name that is too long)
        raise UserError(f'preset "{name}" is not a known name or a file. {suggest(name, known)}')
    with blaming(path):
        document = read_document(path)
        job = parse_entry(document, path.parent)
        if job.preset:
            raise UserError("A preset cannot name another preset. Copy its options instead.")
    return job, str(document.get("description", ""))


def read_entries(path: Path) -> list[Any]:
    """A batch file's jobs, not yet validated, so that a bad one need not spoil the others."""
    suffix = path.suffix.lower()
    if suffix in _STRUCTURED:
        entries = _listed(read_document(path))
    elif suffix in (".txt", ""):
        lines = (line.strip() for line in read_text(path).replace("\r", "\n").split("\n"))
        entries = [{"prompt": line} for line in lines if line and not line.startswith("#")]
    else:
        raise UserError(f"{suffix} files are not read as jobs. Give a .json, .toml or .txt file.")
    if not 0 < len(entries) <= MAX_JOBS:
        raise UserError(f"The file holds {len(entries):,} jobs. Give it between 1 and {MAX_JOBS:,}.")
    return entries


def parse_entry(entry: Any, folder: Path, flags: Job | None = None) -> Job:
    """Relative paths in the entry start at `folder`, where its file lies."""
    values = without_version(entry, VERSION)
    values.pop("description", None)
    if isinstance(model := values.get("model"), str):
        values["model"] = _beside(folder, model, [path.stem for path in (DEFAULTS / "models").glob("*.json")])
    if isinstance(preset := values.get("preset"), str):
        values["preset"] = _beside(folder, preset, preset_files())
    return Job.parse(values | (flags.given() if flags else {}))


def _listed(document: Any) -> list[Any]:
    if isinstance(document, list):
        return document
    if not isinstance(document, dict) or "jobs" not in document:
        return [document]
    common = without_version(document, VERSION)
    if not isinstance(jobs := common.pop("jobs"), list):
        raise UserError('"jobs" must be a list. In TOML, start each job with [[jobs]].')
    return [common | job if isinstance(job, dict) else job for job in jobs]


def _beside(folder: Path, name: str, known: Collection[str]) -> str:
    path = folder.absolute() / name.strip()
    is_path = name.strip() and name.strip().lower() not in known and os.path.exists(path)  # noqa: PTH110
    return str(path) if is_path else name
