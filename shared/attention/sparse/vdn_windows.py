"""Which frames see which in VDN, with the settings of its released weights. Needs no torch."""

from itertools import groupby
from typing import NamedTuple

CHUNK = 5  # frames. A frame's window is its own chunk, and the chunk on either side
_BLOCK = 64  # tokens in a block of the sparse kernel


class Segment(NamedTuple):
    """Consecutive tokens that all see the same keys."""

    frames: range
    window: range | None  # the frames that it sees, besides the first and the last. None if it is one of those
    tokens: range
    slots: range  # its place once every segment is padded to whole blocks

    def sees(self, other: "Segment") -> bool:
        return self.window is None or other.window is None or other.frames.start in self.window


def segments_of(grid: tuple[int, int, int], leading: int = 0) -> list[Segment]:
    """The first frame with the `leading` tokens before it, each chunk of the frames between, and the last frame."""
    count, rows, columns = grid

    def window_of(frame: int) -> range | None:
        if frame in (0, count - 1):
            return None
        first = frame - frame % CHUNK
        return range(max(first - CHUNK, 1), min(first + 2 * CHUNK, count - 1))

    segments = []
    token = slot = 0
    for window, group in groupby(range(count), window_of):
        frames = list(group)
        stop = leading + (frames[-1] + 1) * rows * columns
        padded = stop - token + (token - stop) % _BLOCK
        segments.append(
            Segment(range(frames[0], frames[-1] + 1), window, range(token, stop), range(slot, slot + padded))
        )
        token, slot = stop, slot + padded
    return segments
