"""Step caches: a skipped step reuses what the blocks added in the last computed one. A rule says how long that lasts.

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
    """arXiv 2411.19108: a polynomial turns the change of the time embedding into that of the output."""

    threshold: float
    coefficients: tuple[float, ...]  # from the highest power down

    def allows(self, skipped: range, changes: Sequence[float], passes: int) -> bool:
        powers = list(enumerate(reversed(self.coefficients)))
        return sum(factor * changes[step] ** power for step in skipped for power, factor in powers) < self.threshold


@dataclass(frozen=True)
class MagCache:
    """arXiv 2506.09045: the error follows from how the residual's magnitude is known to drift."""

    threshold: float
    most_skips: int  # in a row
    ratios: tuple[tuple[float, ...], ...]  # by pass and step: the residual's magnitude over that of the step before

    def allows(self, skipped: range, changes: Sequence[float], passes: int) -> bool:
        drifts = (accumulate((ratios[step] for step in skipped), mul) for ratios in self.ratios[:passes])
        errors = (sum(abs(1 - drift) for drift in of_pass) for of_pass in drifts)
        return len(skipped) <= self.most_skips and max(errors) < self.threshold


@dataclass(frozen=True)
class StepCache:
    rule: TeaCache | MagCache
    exempt: frozenset[int] = frozenset()  # steps that are always computed
    observer: Callable[[int, "list[Tensor]"], None] | None = None  # sees every computed step's residuals, by pass

    @property
    def name(self) -> str:
        return type(self.rule).__name__.lower()

    def skipped(self, steps: Sequence[int], changes: Sequence[float], passes: int) -> set[int]:
        """Among consecutive steps that compute one function. `changes` is each step's, of the time embedding."""
        skipped, computed = set(), steps[0]
        for step in steps[1:]:
            if step not in self.exempt and self.rule.allows(range(computed + 1, step + 1), changes, passes):
                skipped.add(step)
            else:
                computed = step
        return skipped


def resampled(values: Sequence[float], count: int) -> tuple[float, ...]:
    """By the nearest index."""
    return tuple(values[round(index * (len(values) - 1) / max(count - 1, 1))] for index in range(count))
