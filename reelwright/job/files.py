"""Parses jobs that users have saved: presets, and the entries of batch files."""

import os
from collections.abc import Callable, Collection
from functools import reduce
from pathlib import Path
from typing import Any

from reelwright.job.documents import blaming, check_count, read_document, without_version
from reelwright.job.lora import Lora
from reelwright.job.options import Job, beneath, layered
from reelwright.job.schema import suggest
from shared.errors import UserError
from shared.files import exists, is_file
from shared.folders import DEFAULTS, config_folder, user_path
from shared.memo import remembered

VERSION = 1
_PRESET_SUFFIXES = (".json", ".toml")


def preset_files() -> dict[str, Path]:
    """Each preset's file, by name. The user's own presets win over the bundled ones."""
    files = {}
    for root in (DEFAULTS, config_folder()):
        for path in sorted((root / "presets").glob("[!.]*")):
            if path.suffix.lower() in _PRESET_SUFFIXES:
                files[path.stem.lower()] = path
    return files


@remembered
def read_preset(name: str) -> tuple[Job, str]:
    """Reads a preset, given its name or file, and returns its options and its description."""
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


def layers_of(job: Job) -> list[Job]:
    """The job's presets in order, and last the job itself. A later layer wins over an earlier one."""
    return [*(read_preset(name)[0] for name in job.presets), job]


def asked_for(job: Job) -> dict[str, Any]:
    """The options that the job and its presets set, layered into one."""
    return reduce(layered, (layer.given() for layer in layers_of(job)))


def layered_loras(job: Job) -> list[Lora]:
    """The LoRAs of the job and its presets. A file that a later layer names again replaces its earlier entries."""
    loras: list[Lora] = []
    for layer in layers_of(job):
        own = list(layer.loras or ())
        named = {lora.path for lora in own}
        loras = [lora for lora in loras if lora.path not in named] + own
    return loras


def parse_entry(entry: Any, folder: Path, flags: Job | None = None) -> Job:
    """Parses one job from a file, with the command line's `flags` layered over it.

    The entry's relative paths start at `folder`, where its file lies. Those of the flags are left as they are.
    """
    overrides = {key: value for key, value in flags or Job() if value is not None}
    merged = layered(without_version(entry, VERSION), overrides)
    values = {key: value for key, value in merged.items() if key not in overrides}
    values.pop("description", None)
    job = Job.parse(values)
    located: dict[str, Any] = {}
    if job.model:
        located["model"] = _path_or_name(folder, job.model, _model_ids)
    if job.model_low:
        located["model_low"] = _path_or_name(folder, job.model_low, lambda: ["none"])
    presets = tuple(_path_or_name(folder, name, preset_files) for name in job.presets)
    if presets:
        located["preset"] = presets[0] if len(presets) == 1 else presets
    job = job.with_media(lambda name: _under(folder, name))
    job = job.with_weights(lambda name: _path_or_name(folder, name, known_names=list))  # or a name in a model folder
    return job.model_copy(update=located | overrides)


def jobs_in(document: Any) -> list[Any]:
    """A batch file's entries, each merged with the file's top-level keys.

    They are not validated here, so that one bad entry does not fail the whole file.
    """
    if isinstance(document, list):
        return document
    if not isinstance(document, dict) or "jobs" not in document:
        return [document]
    common = without_version(document, VERSION)
    jobs = common.pop("jobs")
    if not isinstance(jobs, list):
        raise UserError('"jobs" must be a list. In TOML, start each job with [[jobs]].')
    check_count(len(jobs))
    return [beneath(common, job) | job if isinstance(job, dict) else job for job in jobs]


def _model_ids() -> list[str]:
    return [path.stem for path in (DEFAULTS / "models").glob("*.json")]


def _under(folder: Path, name: str) -> Path:
    return folder.absolute() / os.path.expanduser(name)  # noqa: PTH111 (pathlib raises on an unknown "~name")


def _path_or_name(folder: Path, name: str, known_names: Callable[[], Collection[str]]) -> str:
    """The path of `name` in `folder`, if there is such a file and `name` is not a known name. Otherwise `name`."""
    path = _under(folder, name)
    if exists(path) and name.lower() not in known_names():
        return str(path)
    return name
