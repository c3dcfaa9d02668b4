"""Frame rates as exact fractions: a video's own, and one that a user types."""

from fractions import Fraction
from itertools import pairwise
from statistics import median_low

from shared.media.timeline import Timeline

_TELEVISION = Fraction(1000, 1001)  # 29.97 fps is 30 times this
_ROUNDING = 0.002  # seconds: containers round timestamps to milliseconds


def exact_rate(fps: float) -> Fraction:
    """A typed rate as a fraction. 29.97 and its like stand for television's exact rates, such as 30000/1001."""
    rate = Fraction(fps).limit_denominator(1001)
    television = round(rate / _TELEVISION) * _TELEVISION
    return television if rate.denominator > 2 and abs(rate - television) < 0.005 else rate


def own_rate(timeline: Timeline) -> Fraction:
    """The rate at which a video shows most of its pictures. Pauses, as in a phone's recording, do not lower it."""
    periods = [end - start for start, end in pairwise([*timeline.starts, timeline.end]) if end > start]
    usual = median_low(periods)
    regular = [period for period in periods if abs(period - usual) <= usual / 4]
    seconds = sum(regular)
    measured = len(regular) / seconds
    whole = Fraction(max(round(measured), 1))
    nearest = min(whole, whole * _TELEVISION, key=lambda rate: abs(rate - measured))
    if abs(len(regular) / whole - seconds) < _ROUNDING / 2 and abs(measured - nearest) > 1e-4:
        return whole  # the clip is too short for its timestamps to tell the two apart
    return nearest if abs(len(regular) / nearest - seconds) < _ROUNDING else Fraction(measured).limit_denominator(1001)
