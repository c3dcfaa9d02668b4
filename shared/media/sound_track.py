"""A clip's sound as data: which parts of which files it is made of. Nothing here opens a file."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

MADE = Path("made by the model")  # the `path` of a shot's own sound, until the model has made it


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


def is_made(track: Track) -> bool:
    """Whether the track has sound that a model is to make."""
    return any(segment.path == MADE for segment in track)


def with_made(track: Track, files: Iterable[Path]) -> Track:
    """The track with the files of the shots' sound, in order, in the places that wait for them."""
    waiting = iter(files)
    return [replace(segment, path=next(waiting)) if segment.path == MADE else segment for segment in track]
