"""Writes a video's record, the JSON in its metadata, and gives the job in it."""

import json
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

from reelwright.job.documents import blaming
from reelwright.job.options import Job
from reelwright.job.record import RECORD_VERSION, read_record, recorded_job
from shared.errors import UserError


def record_text(job: Job, extras: Mapping[str, Any]) -> str:
    """The record of a job's video, as JSON. It holds as much as the job's `metadata` allows, which may be nothing."""
    if job.metadata == "none":
        return ""
    if job.metadata == "no-paths":
        job = _without_paths(job)
    record = {"generator": "reelwright", "version": RECORD_VERSION, "job": job.model_dump(mode="json"), **extras}
    return json.dumps(record)


def _without_paths(job: Job) -> Job:
    """The job with only the name of each file. A model or a LoRA is still found by that, in the model folders."""

    def name(path: str) -> str:
        if Path(path) == Path.home():
            return "home"  # its name is the user's
        return PureWindowsPath(path).name or "."  # this splits at either slash, and a Ray worker's system may differ

    presets = tuple(map(name, job.presets))
    names = {
        "model": job.model and name(job.model),
        "model_low": job.model_low and name(job.model_low),
        "preset": presets[0] if len(presets) == 1 else presets or None,
    }
    return job.with_paths(name).model_copy(update=names)


def read_job(path: Path) -> Job:
    """The job that made one of our videos or folders of frames."""
    with blaming(path):
        if not (record := read_record(path)):
            raise UserError("It holds no Reelwright record. Give the video as it was saved: editors drop the record.")
        return recorded_job(record)
