"""Changes a clip's frame rate and keeps its duration, one frame at a time."""

import math
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import count, repeat
from typing import Protocol

import numpy as np

from shared.finishing.cuts import is_cut

_LARGEST_DENOMINATOR = 10**6  # of the ratio of two rates, which must fit FFmpeg's 32-bit fractions


@dataclass(frozen=True)
class Gap:
    """Two neighbouring source frames, and the moments between them that need a new frame."""

    earlier: np.ndarray
    later: np.ndarray
    following: np.ndarray  # the frame after `later`, or `later` again at the end of the clip
    times: Sequence[Fraction]  # strictly between 0, at `earlier`, and 1, at `later`
    step: Fraction  # from each time to the next


class Interpolator(Protocol):
    """Makes the frames that lie between two source frames."""

    def fill(self, gap: Gap) -> Iterator[np.ndarray]:
        """One new frame for each of the gap's times."""


def retimed_count(frames: int, source_fps: Fraction, output_fps: Fraction) -> int:
    """How many frames `retime` yields: every frame that starts before the source ends."""
    return math.ceil(frames / _step(source_fps, output_fps))


def retime(
    frames: Iterable[np.ndarray],
    source_fps: Fraction,
    output_fps: Fraction,
    interpolator: Interpolator,
    cuts: Container[int] = (),
) -> Iterator[np.ndarray]:
    """The same clip at another rate. Output frame k shows the moment k / `output_fps`.

    A source frame that falls on such a moment is yielded itself. The last frame of each shot is held until it ends.
    `cuts` has the numbers of the source frames that start a new shot. Other cuts are detected.

    Frames are made as they are asked for, so the caller can report progress or stop after any of them.
    All frames have one size. They are kept and read again, so neither the source nor the caller may write to one.
    """
    step = _step(source_fps, output_fps)
    source = iter(frames)
    later, following = next(source, None), next(source, None)
    for number in count():
        if later is None:
            return
        earlier, later, following = later, following, next(source, None)
        outputs = range(math.ceil(number / step), math.ceil((number + 1) / step))
        times = [output * step - number for output in outputs]
        if times and times[0] == 0:
            yield earlier
            del times[0]
        if not times:
            continue
        if later is None or number + 1 in cuts or is_cut(earlier, later):
            yield from repeat(earlier, len(times))
        else:
            yield from interpolator.fill(Gap(earlier, later, later if following is None else following, times, step))


def _step(source_fps: Fraction, output_fps: Fraction) -> Fraction:
    """The source frames that pass for each output frame."""
    return (Fraction(source_fps) / Fraction(output_fps)).limit_denominator(_LARGEST_DENOMINATOR)
