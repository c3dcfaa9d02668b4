"""Splits a part of a frame into tiles that a network can run one at a time. Imports no torch."""

from dataclasses import dataclass
from itertools import pairwise
from math import prod
from typing import NamedTuple

from shared.finishing.resizing import Box, Size

SMALLEST_CORE = 32  # pixels: a side of this length or less is not split again


class Tile(NamedTuple):
    """The network sees `window`, and only its result for `core` is kept. Cores do not overlap."""

    core: Box
    window: Box

    @property
    def pixels(self) -> int:
        return prod(self.window.size)


class _Span(NamedTuple):
    """A tile along one axis."""

    start: int
    stop: int
    window_start: int
    window_stop: int


@dataclass(frozen=True)
class Tiling:
    """What a network asks of its tiles."""

    context: int  # pixels that it must see on each side of a core
    multiple: int = 1  # windows lie on a grid of this step, so that it groups pixels as it would in the whole frame

    def split(self, frame: Size, region: Box, most_pixels: int) -> list[Tile]:
        """Covers `region` with even tiles whose windows hold at most `most_pixels`, or else with the smallest tiles."""
        width, height = region.size
        columns = rows = 1
        while True:
            across = self._spans(region.left, region.right, columns, frame[0])
            down = self._spans(region.top, region.bottom, rows, frame[1])
            fits = _longest_window(across) * _longest_window(down) <= most_pixels
            if fits or max(width / columns, height / rows) <= SMALLEST_CORE:
                return [_tile(x, y) for y in down for x in across]
            if width / columns > height / rows:
                columns += 1
            else:
                rows += 1

    def _spans(self, start: int, stop: int, count: int, limit: int) -> list[_Span]:
        edges = [start + (stop - start) * index // count for index in range(count + 1)]
        spans = []
        for first, last in pairwise(edges):
            before, after = first - self.context, last + self.context
            before -= before % self.multiple
            after += -after % self.multiple
            spans.append(_Span(first, last, max(before, 0), min(after, limit)))
        return spans


def _longest_window(spans: list[_Span]) -> int:
    return max(span.window_stop - span.window_start for span in spans)


def _tile(x: _Span, y: _Span) -> Tile:
    core = Box(x.start, y.start, x.stop, y.stop)
    return Tile(core, Box(x.window_start, y.window_start, x.window_stop, y.window_stop))
