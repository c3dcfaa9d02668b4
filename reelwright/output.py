"""Saving a clip with the record of how it was made, and reading that record back."""

import json
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryFile

import av
import numpy as np

from reelwright.catalogue import Model
from reelwright.documents import blaming, without_version
from reelwright.folders import data_folder
from reelwright.job import Job, ResolvedJob
from shared.errors import UserError
from shared.media.atomic import move
from shared.media.names import unique_name
from shared.media.video import read_comment, write_mp4, write_pngs

RECORD_VERSION = 1


def check_writable(output_folder: Path) -> None:
    ways_out = {output_folder: "Choose another with --output-dir", _drafts(): "Set REELWRIGHT_HOME to another"}
    for folder, way_out in ways_out.items():
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with TemporaryFile(dir=folder, buffering=0) as probe:
                probe.write(bytes(2**16))
        except OSError as error:
            raise UserError(f'The folder "{folder}" cannot be written to ({error.strerror}). {way_out}.') from error


def save(frames: Iterable[np.ndarray], job: ResolvedJob, model: Model, attention: str, folder: Path) -> Path:
    """Finishes the clip in our own folder first, so it survives an output disk that filled up or went away."""
    record = {"generator": "reelwright", "version": RECORD_VERSION, "job": job.model_dump(), "attention": attention}
    comment = json.dumps(record | {"notice": model.definition.notice})
    draft = _drafts() / (unique_name(job.prompt) + (".mp4" if job.format == "mp4" else ""))
    try:
        if job.format == "mp4":
            write_mp4(draft, frames, (job.width, job.height), model.fps, comment)
        else:
            write_pngs(draft, frames, comment)
    except (OSError, av.FFmpegError) as error:
        raise UserError(f'The video cannot be written in "{_drafts()}": {error}. Check the free space.') from error
    try:
        move(draft, folder / draft.name)
    except OSError as error:
        raise UserError(f'The video cannot be saved in "{folder}": {error}. It is kept at "{draft}".') from error
    return folder / draft.name


def read_job(path: Path) -> Job:
    """The job that made one of our videos or folders of frames."""
    with blaming(path):
        try:
            record = json.loads(read_comment(path))
        except (OSError, ValueError, RecursionError, av.FFmpegError):
            record = None
        if not isinstance(record, dict) or record.get("generator") != "reelwright":
            raise UserError("It holds no Reelwright record. Give the video as it was saved: editors drop the record.")
        return Job.parse(without_version(record, RECORD_VERSION).get("job"))


def _drafts() -> Path:
    return data_folder() / "unsaved"
