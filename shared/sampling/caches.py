"""Step caches (TeaCache and MagCache): a skipped step reuses the blocks' residual from the last computed step.

Neither rule looks at the latents, so the skipped steps are known before the first is taken. Imports no torch.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import mul
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class TeaCache:
    """TeaCache (arXiv 2411.19108): a polynomial predicts the change in the output from that in the time embedding."""

    threshold: float
    coefficients: tuple[float, ...]  # from the highest power down

    def allows(self, skipped: range, changes: Sequence[float], passes: int) -> bool:
        """Whether all of these consecutive steps may be skipped."""
        powers = list(enumerate(reversed(self.coefficients)))
        error = sum(factor * changes[step] ** power for step in skipped for power, factor in powers)
        return error < self.threshold


@dataclass(frozen=True)
class MagCache:
    """MagCache (arXiv 2506.09045): predicts the error of skipping from calibrated ratios of residual magnitudes."""

    threshold: float
    most_skips: int  # in a row
    ratios: tuple[tuple[float, ...], ...]  # by pass and step: the residual's magnitude over that of the step before

    def allows(self, skipped: range, changes: Sequence[float], passes: int) -> bool:
        """Whether all of these consecutive steps may be skipped."""
        errors = []
        for ratios in self.ratios[:passes]:
            drifts = accumulate((ratios[step] for step in skipped), mul)
            errors.append(sum(abs(1 - drift) for drift in drifts))
        return len(skipped) <= self.most_skips and max(errors) < self.threshold


@dataclass(frozen=True)
class StepCache:
    """A rule for skipping steps, and the steps that it may not skip."""

    rule: TeaCache | MagCache
    exempt: frozenset[int] = frozenset()  # steps that are always computed
    observer: Callable[[int, "list[Tensor]"], None] | None = None  # sees every computed step's residuals, by pass

    @property
    def name(self) -> str:
        return type(self.rule).__name__.lower()

    def skipped(self, steps: Sequence[int], changes: Sequence[float], passes: int) -> set[int]:
        """Which of `steps` to skip. They must be consecutive, and run the same weights and blocks.

        `changes` holds the relative change of the time embedding at each step of the schedule.
        """
        skipped = set()
        computed = steps[0]
        for step in steps[1:]:
            if step not in self.exempt and self.rule.allows(range(computed + 1, step + 1), changes, passes):
                skipped.add(step)
            else:
                computed = step
        return skipped


def resampled(values: Sequence[float], count: int) -> tuple[float, ...]:
    """`values` stretched or shrunk to `count` entries, by the nearest index."""
    return tuple(values[round(index * (len(values) - 1) / max(count - 1, 1))] for index in range(count))
