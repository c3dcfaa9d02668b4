"""A clip's sound as data: which parts of which files it is made of. Nothing here opens a file."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Segment:
    """So many seconds of a file's sound, or of silence if there is no `path`.

    `start` is a time on the file's own clock, which its pictures follow too. None means where the sound begins.
    Wherever the file has no sound in that time, the segment is silent.
    """

    seconds: float
    path: Path | None = None
    start: float | None = None


Track = Sequence[Segment]  # played one after another


def is_silent(track: Track) -> bool:
    return not any(segment.path for segment in track)
