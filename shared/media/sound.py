"""Reads a track, a little at a time, as float32 [2 channels, samples] at 48 kHz."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from itertools import accumulate, pairwise

import numpy as np

from shared.media.sound_file import SoundFile
from shared.media.sound_resampling import RATE, Piece
from shared.media.sound_track import Track


def read_track(track: Track) -> Generator[np.ndarray, None, None]:
    """A track's samples, in short chunks."""
    # The borders are rounded, and not the lengths, so that rounding does not add up over many segments.
    borders = [round(time * RATE) for time in accumulate((segment.seconds for segment in track), initial=0.0)]
    for segment, (start, end) in zip(track, pairwise(borders), strict=True):
        if segment.path is None:
            yield from _silence(end - start)
            continue
        with closing(SoundFile(segment.path).pieces(segment.start, segment.seconds)) as pieces:
            yield from _placed(pieces, end - start)


def _placed(pieces: Iterable[Piece], length: int) -> Iterator[np.ndarray]:
    """The samples from position 0 up to `length`. Gaps become silence, and what overlaps earlier sound is left out."""
    done = 0
    for position, samples in pieces:
        gap = max(min(position, length) - done, 0)
        yield from _silence(gap)
        done += gap
        wanted = samples[:, max(done - position, 0) : max(length - position, 0)]
        if wanted.size:
            yield wanted
            done += wanted.shape[1]
    yield from _silence(length - done)


def _silence(length: int) -> Iterator[np.ndarray]:
    for done in range(0, length, RATE):
        yield np.zeros((2, min(RATE, length - done)), np.float32)
