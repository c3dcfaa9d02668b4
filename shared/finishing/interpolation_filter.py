"""Interpolates frames with FFmpeg's `minterpolate` filter, which matches blocks on the CPU and needs no weights."""

from collections.abc import Iterator
from fractions import Fraction

import av
import numpy as np

from shared.finishing.retiming import Gap

_BLOCK = 16  # pixels a side. The filter needs two blocks each way, and finds no motion in a partial one.
# Full range and full chroma, or new frames would differ in colour from the source frames beside them.
_PIXEL_FORMAT = "yuvj444p"
_CONVERSION = "flags=accurate_rnd+full_chroma_int"


def has_minterpolate() -> bool:
    """Whether this build of PyAV has the filter."""
    return "minterpolate" in av.filter.filters_available


class Minterpolate:
    """An `Interpolator` that keeps one filter running from gap to gap.

    The filter takes about 300 bytes of RAM for each pixel, which PyAV frees only when the garbage collector runs.
    """

    def __init__(self) -> None:
        self._filter: _Filter | None = None

    def fill(self, gap: Gap) -> Iterator[np.ndarray]:
        if self._filter is None or (self._filter.shape, self._filter.step) != (gap.earlier.shape, gap.step):
            self._filter = _Filter(gap.earlier, gap.step)
        return self._filter.fill(gap)


class _Filter:
    """A running filter, for frames of one shape and one ratio of rates.

    It fills a gap when it has been given the frame that follows. It makes a frame at each whole second of its clock,
    so the source frames are stamped such that a gap's times fall on whole seconds.
    """

    def __init__(self, like: np.ndarray, step: Fraction) -> None:
        self.shape = like.shape
        self.step = step
        self._ticks_a_second, self._ticks_a_gap = step.as_integer_ratio()
        self._graph = _graph(_padded(like), Fraction(1, self._ticks_a_second))
        self._last_gap: Gap | None = None
        self._last_tick = 0  # of the frame that was pushed last

    def fill(self, gap: Gap) -> Iterator[np.ndarray]:
        offsets = [int(time * self._ticks_a_gap) for time in gap.times]  # in ticks from the gap's start
        start = self._last_tick - self._ticks_a_gap
        if not self._continues(gap) or (start + offsets[0]) % self._ticks_a_second:
            start = self._last_tick + 1
            start += -(start + offsets[0]) % self._ticks_a_second
            self._push(gap.earlier, start)
            self._push(gap.later, start + self._ticks_a_gap)
        self._push(gap.following, start + 2 * self._ticks_a_gap)
        self._last_gap = gap
        for offset in offsets:
            yield self._pull((start + offset) // self._ticks_a_second)

    def _continues(self, gap: Gap) -> bool:
        """Whether the gap's two frames are the last two that the filter was given."""
        last = self._last_gap
        return last is not None and last.later is gap.earlier and last.following is gap.later

    def _push(self, pixels: np.ndarray, tick: int) -> None:
        frame = av.VideoFrame.from_ndarray(_padded(pixels), format="rgb24")
        frame.pts = self._last_tick = tick
        self._graph.vpush(frame)

    def _pull(self, second: int) -> np.ndarray:
        """The frame of that second. Those before it are copies of source frames, or lie in gaps that were skipped."""
        frame = self._graph.vpull()
        while frame.pts != second:
            frame = self._graph.vpull()
        height, width, _ = self.shape
        return frame.to_ndarray()[:height, :width].copy()


def _padded(frame: np.ndarray) -> np.ndarray:
    """The frame, with its right and bottom edges repeated to fill whole blocks."""
    rows, columns = (max(-side % _BLOCK, 2 * _BLOCK - side) for side in frame.shape[:2])
    return np.pad(frame, ((0, rows), (0, columns), (0, 0)), mode="edge")


def _graph(like: np.ndarray, time_base: Fraction) -> av.filter.Graph:
    """A filter graph that takes RGB frames of this one's size, and gives an RGB frame for each second."""
    graph = av.filter.Graph()
    height, width = like.shape[:2]
    graph.link_nodes(
        graph.add("buffer", f"video_size={width}x{height}:pix_fmt=rgb24:time_base={time_base}"),
        graph.add("scale", _CONVERSION),
        graph.add("format", _PIXEL_FORMAT),
        graph.add("minterpolate", "fps=1:scd=none"),  # cuts have been found already
        graph.add("scale", _CONVERSION),
        graph.add("format", "rgb24"),
        graph.add("buffersink"),
    ).configure()
    return graph
