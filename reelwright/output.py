"""Saves a clip with its record (JSON metadata that holds the job), and reads that record back.

A clip is first written as a draft in the data folder, and then delivered to the output folder. So it survives an output
disk that has filled up or gone away.
"""

import filecmp
import json
import math
import os
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from itertools import count, takewhile
from pathlib import Path
from tempfile import TemporaryFile
from types import TracebackType
from typing import IO, Any, Self

import av
import numpy as np
from pydantic import Field

from reelwright.job.documents import blaming, without_version
from reelwright.job.name_template import output_name
from reelwright.job.options import Job, ResolvedJob
from shared.errors import UserError
from shared.files import atomic, remove
from shared.folders import data_folder
from shared.media.names import unique_name
from shared.media.video import WriteFrame, mp4_writer, png_writer, read_comment, write_mp4

RECORD_VERSION = 1
_BLOCK = 2**16  # disk space is reserved in units of this many bytes
_BYTES_PER_PIXEL = {"mp4": 0.25, "png": 2}  # generous: a busy 480p mp4 takes about 0.1
_MOST_RESERVED = 2**28
_WRITE_ERRORS = (OSError, av.FFmpegError)


class MovedJob(ResolvedJob):
    """A job whose paths point to copies of its files on a Ray worker. Its video records `original` instead."""

    original: ResolvedJob = Field(exclude=True)


class ClipWriter:
    """The frame sink that saves a job's video. Use it as a context manager; `path` is set once it has finished.

    On entry it reserves disk space for the clip (up to 256 MiB), and frees it frame by frame. So a disk that fills up
    during hours of sampling still has room for the frames to come.
    """

    path: Path

    def __init__(
        self, job: ResolvedJob, folder: Path, extras: dict[str, Any], on_frame: WriteFrame | None = None
    ) -> None:
        """`extras` are added to the video's record. `on_frame` sees each frame before it is written."""
        self._job = job.original if isinstance(job, MovedJob) else job
        self._folder = folder
        self._extras = extras
        self._on_frame = on_frame
        self._frames_left = job.frames
        self._bytes_per_frame = min(job.width * job.height * _BYTES_PER_PIXEL[job.format], _MOST_RESERVED / job.frames)
        self._open_draft = ExitStack()

    def __enter__(self) -> Self:
        self._reserved = _reserve_for_drafts(self._frames_left * self._bytes_per_frame)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        """Deletes an unfinished draft. A failure to close it must not hide the error that stopped the job."""
        self._reserved.close()
        with suppress(*_WRITE_ERRORS):
            self._open_draft.__exit__(kind, error, traceback)

    def start(self, attention: str) -> None:
        """Opens the draft."""
        job = self._job
        record = {
            "generator": "reelwright",
            "version": RECORD_VERSION,
            "job": job.model_dump(mode="json"),
            "attention": attention,
            **self._extras,
        }
        comment = json.dumps(record)
        name = output_name(job)
        suffix = ".mp4" if job.format == "mp4" else ""
        self._draft = _draft_path(name, suffix)
        self._wanted = self._folder / f"{name}{suffix}"
        if job.format == "mp4":
            writer = mp4_writer(self._draft, (job.width, job.height), job.fps, comment)
        else:
            writer = png_writer(self._draft, comment)
        with self._writing():
            self._shrink_reservation()
            self._write_frame = self._open_draft.enter_context(writer)

    def write(self, frame: np.ndarray) -> None:
        if self._on_frame:
            self._on_frame(frame)
        self._frames_left -= 1
        with self._writing():
            self._shrink_reservation()
            self._write_frame(frame)

    def finish(self) -> None:
        """Completes the draft, and moves it to the output folder."""
        with self._writing():
            self._open_draft.close()
        self.path = deliver(self._draft, self._wanted)
        remove(self._draft)

    def _shrink_reservation(self) -> None:
        """Keeps only the space of the frames still to come, less one block for the header and the record."""
        size = int(self._frames_left * self._bytes_per_frame) - _BLOCK
        self._reserved.truncate(max(size, 0))

    def _writing(self) -> AbstractContextManager[None]:
        seed = self._job.seed
        return _writing_a_draft(f"Free some space. The same job with --seed {seed} then goes on from its saved work.")


def check_writable(output_folder: Path) -> None:
    """Raises `UserError` unless both the output folder and the folder for drafts can be written to."""
    _reserve(output_folder, _BLOCK, "Choose another with --output-dir").close()
    _reserve_for_drafts(_BLOCK).close()


def save(write: Callable[[Path], None], folder: Path, name: str, suffix: str) -> Path:
    """Saves a clip that is already made. `write` writes it at the path that it is given."""
    draft = _draft_path(name, suffix)
    with _writing_a_draft("Free some space."):
        write(draft)
    path = deliver(draft, folder / f"{name}{suffix}")
    remove(draft)
    return path


def save_mp4(
    frames: Iterable[np.ndarray], size: tuple[int, int], fps: int, comment: str, folder: Path, name: str
) -> Path:
    return save(lambda draft: write_mp4(draft, frames, size, fps, comment), folder, name, ".mp4")


def deliver(source: Path, wanted: Path, *, repeatable: bool = False) -> Path:
    """Copies a finished file or folder to `wanted`, and returns where it went.

    It never replaces anything: if the name is taken, it adds a number, as in "cat(2).mp4". With `repeatable`, an
    identical copy under one of those names counts as delivered, so a retry after a crash adds no second copy.
    """
    try:
        if repeatable and (earlier := _earlier_copy(source, wanted)):
            return earlier
        hidden = wanted.with_name(f".{secrets.token_hex(8)}.partial")
        try:
            with atomic(hidden) as partial:  # for its fsync: the copy must be on disk before it has a name
                copy = shutil.copytree if source.is_dir() else shutil.copyfile
                copy(source, partial)
            for name in _numbered_names(source, wanted):
                if _take_name(hidden, name):
                    break
            return name
        finally:
            remove(hidden)
    except OSError as error:
        message = (
            f'The video cannot be saved in "{wanted.parent}": {error.strerror or error}. It is kept at "{source}".'
        )
        if repeatable:
            message += " Free some space or choose another folder, then retry: only the saving is done again."
        raise UserError(message) from error


def read_record(path: Path) -> dict[str, Any] | None:
    """The record in one of our videos or folders of frames, or None for anything else."""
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
    """The job in a record."""
    job = Job.parse(without_version(record, RECORD_VERSION).get("job"))
    # The record holds the values that the preset gave. The preset itself may since have changed or gone.
    return job.model_copy(update={"preset": None})


def _numbered_names(source: Path, wanted: Path) -> Iterator[Path]:
    """Yields "cat.mp4", "cat(2).mp4", "cat(3).mp4" and so on. A folder's number goes at the very end."""
    yield wanted
    suffix = "" if source.is_dir() else wanted.suffix
    stem = wanted.name.removesuffix(suffix)
    for number in count(2):
        yield wanted.with_name(f"{stem}({number}){suffix}")


def _take_name(path: Path, name: Path) -> bool:
    """Renames `path` unless the name is taken. Of several processes that try the same name, only one succeeds."""
    if path.is_dir():
        if name.exists():
            return False
        try:
            path.rename(name)  # no system renames a folder over a file, or over a folder that holds anything
        except OSError:
            if name.exists():
                return False
            raise
        return True
    # A rename would replace a file, and exFAT has no hard links. So claim the name first, with an empty file.
    try:
        name.touch(exist_ok=False)
    except OSError:
        if os.path.lexists(name):
            return False
        raise
    try:
        path.replace(name)
    except OSError:
        remove(name)
        raise
    return True


def _earlier_copy(source: Path, wanted: Path) -> Path | None:
    for name in takewhile(Path.exists, _numbered_names(source, wanted)):
        if _has_same_contents(source, name):
            return name
    return None


def _has_same_contents(source: Path, other: Path) -> bool:
    if source.is_dir():
        return all(_has_same_contents(file, other / file.name) for file in source.iterdir())
    return other.is_file() and filecmp.cmp(source, other, shallow=False)


def _drafts_folder() -> Path:
    return data_folder() / "unsaved"


def _draft_path(name: str, suffix: str) -> Path:
    return _drafts_folder() / (unique_name(name) + suffix)


@contextmanager
def _writing_a_draft(way_out: str) -> Iterator[None]:
    """Turns an error in writing into one for the user."""
    try:
        yield
    except _WRITE_ERRORS as error:
        raise UserError(f'The video cannot be written in "{_drafts_folder()}": {error}. {way_out}') from error


def _reserve_for_drafts(size: float) -> IO[bytes]:
    return _reserve(_drafts_folder(), size, "Free some space, or set REELWRIGHT_HOME to another")


def _reserve(folder: Path, size: float, way_out: str) -> IO[bytes]:
    """Reserves disk space in a folder, with a nameless file of that size. Closing the file frees the space."""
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
