"""Converts decoded sound of any rate and any channels to stereo at 48 kHz, and keeps its place in time."""

from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import NamedTuple

import av
import numpy as np

RATE = 48_000
# Timestamps are rounded, so samples are counted until the two differ by this many seconds: under a frame at 60 fps.
DRIFT = 0.015


class Piece(NamedTuple):
    """Samples as float32 [2 channels, samples], and the number of the first."""

    position: int
    samples: np.ndarray


def resampled(frames: Iterable[tuple[float, av.AudioFrame]]) -> Iterator[Piece]:
    """Converts frames, each of which comes with its time in seconds."""
    run = None
    for time, frame in frames:
        if run and not run.goes_on_with(frame, time):
            yield from run.convert(None)
            run = None
        run = run or _Run(frame, time)
        yield from run.convert(frame)
    if run:
        yield from run.convert(None)


class _Run:
    """Resamples frames that have one format and follow each other without a gap."""

    def __init__(self, first: av.AudioFrame, start: float) -> None:
        self._end = start  # of the frames so far, in seconds
        self._position = round(start * RATE)
        self._format = _format_of(first)
        rate, format, layout = self._format
        # Left to itself FFmpeg makes mono quieter, by sharing it between two channels, and lets a mix of 5.1 clip.
        mixed = "mono" if first.layout.nb_channels == 1 else "stereo"
        self._graph = av.filter.Graph()
        self._graph.link_nodes(
            self._graph.add_abuffer(sample_rate=rate, format=format, layout=layout, time_base=Fraction(1, rate)),
            self._graph.add("aresample", f"{RATE}:out_sample_fmt=fltp:out_chlayout={mixed}:rematrix_maxval=1"),
            self._graph.add("abuffersink"),
        ).configure()

    def goes_on_with(self, frame: av.AudioFrame, time: float) -> bool:
        return _format_of(frame) == self._format and abs(time - self._end) <= DRIFT

    def convert(self, frame: av.AudioFrame | None) -> Iterator[Piece]:
        """None ends the run, and gives the samples that the resampler still holds."""
        if frame is not None:
            self._end += frame.samples / frame.sample_rate
            frame.pts = None
        self._graph.push(frame)
        while True:
            try:
                converted = self._graph.pull()
            except (av.BlockingIOError, av.EOFError):
                return
            assert isinstance(converted, av.AudioFrame)
            samples = np.nan_to_num(converted.to_ndarray(), posinf=0, neginf=0)  # the encoder would refuse them
            yield Piece(self._position, np.broadcast_to(samples, (2, converted.samples)))
            self._position += converted.samples


def _format_of(frame: av.AudioFrame) -> tuple[int, str, str]:
    return frame.sample_rate, frame.format.name, frame.layout.name
