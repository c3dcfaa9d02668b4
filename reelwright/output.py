"""Saving a clip with the record of how it was made, and reading that record back."""

import json
import math
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

import av
import numpy as np
from pydantic import Field

from reelwright.job.documents import blaming, without_version
from reelwright.job.name_template import output_name
from reelwright.job.options import Job, ResolvedJob
from shared.errors import UserError
from shared.files import move
from shared.folders import data_folder
from shared.media.names import free_path, unique_name
from shared.media.video import read_comment, write_mp4, write_pngs

RECORD_VERSION = 1
_BLOCK = 2**16
_BYTES_PER_PIXEL = {"mp4": 0.25, "png": 2}  # generous: a busy 480p mp4 takes about 0.1
_MOST_RESERVED = 2**28


class MovedJob(ResolvedJob):
    """A job that runs on copies of its files. Its video records the original, with the user's own paths."""

    original: ResolvedJob = Field(exclude=True)


def check_writable(output_folder: Path) -> None:
    with _holding(output_folder, _BLOCK, "Choose another with --output-dir"), _holding_drafts(_BLOCK):
        pass


def room_for(job: ResolvedJob) -> IO[bytes]:
    """Holds disk space for the clip, so that a disk which fills up during hours of sampling cannot cost it."""
    return _holding_drafts(min(job.width * job.height * job.frames * _BYTES_PER_PIXEL[job.format], _MOST_RESERVED))


def save(frames: Iterable[np.ndarray], job: ResolvedJob, folder: Path, **facts: Any) -> Path:
    """`facts` join the job in the record."""
    job = job.original if isinstance(job, MovedJob) else job
    record = {"generator": "reelwright", "version": RECORD_VERSION, "job": job.model_dump(mode="json")}
    comment, name = json.dumps(record | facts), output_name(job)
    try:
        if job.format == "mp4":
            return save_mp4(frames, (job.width, job.height), job.fps, comment, folder, name)
        return deliver(lambda draft: write_pngs(draft, frames, comment), folder, name, "")
    except _Unwritten as error:
        raise UserError(f"{error} The same job with --seed {job.seed} then goes on from its saved work.") from error


def save_mp4(
    frames: Iterable[np.ndarray], size: tuple[int, int], fps: int, comment: str, folder: Path, name: str
) -> Path:
    return deliver(lambda draft: write_mp4(draft, frames, size, fps, comment), folder, name, ".mp4")


def read_record(path: Path) -> dict[str, Any] | None:
    """None for anything but one of our videos or folders of frames."""
    try:
        record = json.loads(read_comment(path))
    except (OSError, ValueError, RecursionError, av.FFmpegError):
        return None
    return record if isinstance(record, dict) and record.get("generator") == "reelwright" else None


def read_job(path: Path) -> Job:
    """The job that made one of our videos or folders of frames."""
    with blaming(path):
        if not (record := read_record(path)):
            raise UserError("It holds no Reelwright record. Give the video as it was saved: editors drop the record.")
        return recorded_job(record)


def recorded_job(record: dict[str, Any]) -> Job:
    # The record holds what the preset said then. The preset itself may since have changed or gone.
    return Job.parse(without_version(record, RECORD_VERSION).get("job")).model_copy(update={"preset": None})


class _Unwritten(UserError):
    """Not even a draft could be made."""


def deliver(write: Callable[[Path], None], folder: Path, name: str, suffix: str) -> Path:
    """Finishes the clip in our own folder first, so it survives an output disk that filled up or went away."""
    draft = _drafts() / (unique_name(name) + suffix)
    try:
        write(draft)
    except (OSError, av.FFmpegError) as error:
        raise _Unwritten(f'The video cannot be written in "{_drafts()}": {error}. Free some space.') from error
    try:
        target = free_path(folder, name, suffix)
        move(draft, target)
    except OSError as error:
        raise UserError(f'The video cannot be saved in "{folder}": {error}. It is kept at "{draft}".') from error
    return target


def _drafts() -> Path:
    return data_folder() / "unsaved"


def _holding_drafts(size: float) -> IO[bytes]:
    return _holding(_drafts(), size, "Free some space, or set REELWRIGHT_HOME to another")


def _holding(folder: Path, size: float, way_out: str) -> IO[bytes]:
    """A nameless file of that size, which is gone once it is closed."""
    try:
        with ExitStack() as stack:
            folder.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(TemporaryFile(dir=folder))
            file.writelines(bytes(_BLOCK) for _ in range(math.ceil(size / _BLOCK)))
            file.flush()
            stack.pop_all()
    except OSError as error:
        raise UserError(f'The folder "{folder}" cannot be written to ({error.strerror}). {way_out}.') from error
    return file
