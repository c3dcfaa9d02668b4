"""A path's errors in the blocks of a real model, and their summary."""

from dataclasses import dataclass
from statistics import median

from reelwright.bench.speed import Status, wrongness
from reelwright.plan.backends import Backends

LIMIT = 0.5  # unrelated output gives 1.4. Nobody knows yet what is usual for Wan, so only garbage counts as wrong


@dataclass(frozen=True)
class BlockError:
    expert: str | None  # high or low, if the model has two
    block: str
    timestep: float
    error: float  # relative L2, of what the block adds to its input


@dataclass(frozen=True)
class PathErrors:
    attention: str
    precision: str
    status: Status
    reason: str | None
    median: float | None
    worst: BlockError | None
    blocks: list[BlockError]


def summarise(backends: Backends, errors: list[BlockError], fault: str | None) -> PathErrors:
    worst = max(errors, key=lambda each: each.error, default=None)
    middle = median(each.error for each in errors) if errors else None
    wrong = wrongness(worst.error, LIMIT) if worst else None
    status: Status = "failed" if fault else "wrong" if wrong else "ok"
    return PathErrors(backends.attention, backends.precision, status, fault or wrong, middle, worst, errors)
