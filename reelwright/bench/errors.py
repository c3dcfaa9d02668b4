"""The results of the block-by-block check: a path's error in each block of a real model, and their summary."""

from dataclasses import dataclass
from statistics import median

from reelwright.bench.speed import Status, why_wrong
from reelwright.plan.backends import Backends

# The largest error that passes. Unrelated output gives 1.4.
# What is usual for real weights is not known yet, so only garbage counts as wrong.
LIMIT = 0.5


@dataclass(frozen=True)
class BlockError:
    """A path's error in one block at one timestep."""

    expert: str | None  # high or low, if the model has two
    block: str
    timestep: float
    error: float  # relative L2, of what the block adds to its input


@dataclass(frozen=True)
class PathErrors:
    """All errors of one path."""

    attention: str
    precision: str
    status: Status
    reason: str | None
    median: float | None
    worst: BlockError | None
    blocks: list[BlockError]


def summarise(backends: Backends, errors: list[BlockError], fault: str | None) -> PathErrors:
    """Judges a path by its worst block. `fault` says why it could not run to the end, if so."""
    worst = max(errors, key=lambda each: each.error, default=None)
    median_error = median(each.error for each in errors) if errors else None
    too_large = why_wrong(worst.error, LIMIT) if worst else None
    status: Status
    if fault:
        status = "failed"
    elif too_large:
        status = "wrong"
    else:
        status = "ok"
    reason = fault or too_large
    return PathErrors(backends.attention, backends.precision, status, reason, median_error, worst, errors)
