"""Sets disk space aside, so that a disk without room is refused before sampling and one that fills up does no harm."""

import math
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

from reelwright.job.options import ResolvedJob
from reelwright.output.drafts import unsaved_folder
from shared.errors import UserError

_BLOCK = 2**16  # space is reserved in units of this many bytes
_BYTES_PER_PIXEL = {"mp4": 0.25, "png": 2}  # generous: a busy 480p mp4 takes about 0.1
_FRAMES_HELD_BACK = {"mp4": 64, "png": 0}  # at most so many frames are in the encoder, and not yet on disk
_MOST_RESERVED = 2**28


class Reservation:
    """The space for one clip's draft and for its copy in the output folder, up to 256 MiB each."""

    def __init__(self, job: ResolvedJob, frames: int, output_folder: Path) -> None:
        self._frames_left = frames + min(_FRAMES_HELD_BACK[job.format], frames)
        generous = math.prod(job.delivered_size) * _BYTES_PER_PIXEL[job.format]
        self._bytes_per_frame = min(generous, _MOST_RESERVED / self._frames_left)
        with ExitStack() as stack:
            self._for_draft = stack.enter_context(_reserve_for_drafts(self._frames_left * self._bytes_per_frame))
            self._for_copy = _reserve_for_output(output_folder, frames * self._bytes_per_frame)
            stack.pop_all()

    def free_frames(self, count: int) -> None:
        """Frees the space of so many frames. The first call also frees one block, for the header and the record."""
        self._frames_left -= count
        size = int(self._frames_left * self._bytes_per_frame) - _BLOCK
        self._for_draft.truncate(max(size, 0))

    def close(self) -> None:
        """Frees all that is left."""
        self._for_draft.close()
        with suppress(OSError):  # the output disk has gone away, which the delivery reports
            self._for_copy.close()


def check_writable(output_folder: Path) -> None:
    """Raises `UserError` unless both the output folder and the folder for drafts can be written to."""
    _reserve_for_output(output_folder, _BLOCK).close()
    _reserve_for_drafts(_BLOCK).close()


def _reserve_for_output(folder: Path, size: float) -> IO[bytes]:
    return _reserve(folder, size, "Choose another with --output-dir")


def _reserve_for_drafts(size: float) -> IO[bytes]:
    return _reserve(unsaved_folder(), size, "Free some space, or set REELWRIGHT_HOME to another")


def _reserve(folder: Path, size: float, way_out: str) -> IO[bytes]:
    """Reserves disk space in a folder, with a nameless file of that size. Closing the file frees the space."""
    try:
        with ExitStack() as stack:
            folder.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(TemporaryFile(dir=folder, prefix="."))
            file.writelines(bytes(_BLOCK) for _ in range(math.ceil(size / _BLOCK)))
            file.flush()
            stack.pop_all()
    except OSError as error:
        raise UserError(f'The folder "{folder}" cannot be written to ({error.strerror}). {way_out}.') from error
    return file
