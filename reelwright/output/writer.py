"""Writes frames to a draft, and delivers it once it is complete."""

import errno
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import av
import numpy as np
from pydantic import Field

from reelwright.job.name_template import output_name
from reelwright.job.options import ResolvedJob
from reelwright.output.delivery import deliver_draft
from reelwright.output.drafts import new_draft, unsaved_folder
from reelwright.output.record import record_text
from reelwright.output.space import Reservation
from shared.errors import UserError
from shared.media.sound_track import Track, with_made
from shared.media.video import mp4_writer, png_writer, write_mp4

_WRITE_ERRORS = (OSError, av.FFmpegError)


class MovedJob(ResolvedJob):
    """A job whose paths point to copies of its files on a Ray worker. Its video records `original` instead."""

    original: ResolvedJob = Field(exclude=True)


class ClipWriter:
    """Saves a job's video, a frame at a time. Use it as a context manager; `path` is set once it has finished.

    On entry it reserves disk space for the clip, and frees it frame by frame. So a disk that fills up during hours of
    sampling still has room for the frames to come.
    """

    path: Path

    def __init__(
        self,
        job: ResolvedJob,
        folder: Path,
        extras: dict[str, Any],
        frames: int | None = None,
        sound: Track = (),
    ) -> None:
        """`extras` are added to the video's record.

        `frames` is how many will come, if finishing makes that differ from the job's.
        """
        self._job = job.original if isinstance(job, MovedJob) else job
        self._folder = folder
        self._extras = extras
        self._frames = frames or job.frames
        self._sound = sound
        self._made_sound: list[Path] = []
        self._encoder = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as stack, self._writing():
            self._space = stack.enter_context(closing(Reservation(self._job, self._frames, self._folder)))
            self._draft = stack.enter_context(new_draft())
            self._held = stack.pop_all()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        """Deletes the draft. A failure to close the encoder must not hide the error that stopped the job."""
        with self._held, suppress(*_WRITE_ERRORS):
            self._encoder.__exit__(kind, error, traceback)

    def add_sound(self, wav: bytes) -> None:
        """Keeps a shot's own sound in the draft, for the place in the track that waits for it."""
        self._made_sound.append(self._draft.folder / f"sound-{len(self._made_sound)}.wav")
        with self._writing():
            self._space.free_frames(0)
            self._made_sound[-1].write_bytes(wav)

    def start(self, attention: str) -> None:
        """Opens the encoder."""
        job = self._job
        record = record_text(job, {"attention": attention, **self._extras})
        if job.format == "mp4":
            sound = with_made(self._sound, self._made_sound)
            writer = mp4_writer(self._draft.clip, job.delivered_size, job.output_rate, record, sound)
            self._wanted = self._folder / f"{output_name(job)}.mp4"
        else:
            writer = png_writer(self._draft.clip, record)
            self._wanted = self._folder / output_name(job)
        with self._writing():
            self._space.free_frames(0)
            self._write_frame = self._encoder.enter_context(writer)

    def write(self, frame: np.ndarray) -> None:
        with self._writing():
            self._space.free_frames(1)
            self._write_frame(frame)

    def finish(self) -> None:
        """Completes the draft, and delivers it to the output folder."""
        with self._writing():
            self._space.close()
            self._encoder.close()
            self.path = deliver_draft(self._draft, self._wanted)

    def _writing(self) -> AbstractContextManager[None]:
        return _writing_a_draft(f" The same job with --seed {self._job.seed} then goes on from its saved work.")


def save(write: Callable[[Path], None], folder: Path, name: str, suffix: str) -> Path:
    """Saves a clip that is already made. `write` writes it at the path that it is given."""
    with _writing_a_draft(), new_draft() as draft:
        write(draft.clip)
        return deliver_draft(draft, folder / f"{name}{suffix}")


def save_mp4(
    frames: Iterable[np.ndarray], size: tuple[int, int], fps: int | Fraction, comment: str, folder: Path, name: str
) -> Path:
    return save(lambda draft: write_mp4(draft, frames, size, fps, comment), folder, name, ".mp4")


@contextmanager
def _writing_a_draft(what_then: str = "") -> Iterator[None]:
    """Turns an error in writing into one for the user."""
    try:
        yield
    except _WRITE_ERRORS as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        way_out = "Free some space." if is_full else "Check that disk."
        raise UserError(
            f'The video cannot be written in "{unsaved_folder()}": {error}. {way_out}{what_then}'
        ) from error
