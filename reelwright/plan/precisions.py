"""Chooses the precision for `auto`, and its matmul's launch configuration, from the trials' timings."""

from shared.kernels.target import Capability, MatmulShape
from shared.trial.verdicts import LINEAR_SPEED, MARGIN, SIXTEEN_BITS, Trials

FULL_RATE_FP8 = 9, 10  # the major capabilities of Hopper and B200; on RTX cards, FP8 has half the rate of INT8


def by_preference(capability: Capability | None) -> list[str]:
    """The 8-bit precisions. The first is the default, which is assumed to be fastest until it has been measured."""
    return ["fp8", "int8"] if capability and capability[0] in FULL_RATE_FP8 else ["int8", "fp8"]


def fault_at_full_size(trials: Trials, precision: str) -> str | None:
    """The error of a precision that failed in the full-size matmul timing, or None.

    If that trial timed no precision at all, it crashed, and none is blamed.
    """
    timings = trials.timings(LINEAR_SPEED)
    return trials.fault(LINEAR_SPEED) if timings and precision not in timings else None


def fastest_precisions(trials: Trials, usable: list[str], native: str) -> list[str]:
    """The usable 8-bit precisions that are within `MARGIN` of the fastest, or else the native type."""
    times = {name: timing.milliseconds for name, timing in trials.timings(LINEAR_SPEED).items()}
    timed = [name for name in usable if name in times]
    if not timed:
        return usable[:1] or [native]
    best = min(times[name] for name in (*timed, SIXTEEN_BITS) if name in times)
    return [name for name in timed if times[name] < MARGIN * best] or [native]


def fastest_matmul_shape(trials: Trials, precision: str) -> MatmulShape | None:
    """The launch shape that won for this precision's matmul. None stands for the default."""
    timing = trials.timings(LINEAR_SPEED).get(precision)
    return MatmulShape(*timing.shape) if timing and timing.shape else None
