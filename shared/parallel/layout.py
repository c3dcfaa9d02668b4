"""How a job is divided among ranks. Imports no torch."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

RING_MODES = "sdpa", "int8", "flash"  # attention modes that return the log-sum-exp, which a ring needs


@dataclass(frozen=True)
class Layout:
    """The ranks of a job, in one or two teams. A team's ranks divide the tokens.

    With two teams, each takes one guidance pass. A single team takes both.
    """

    ranks: int = 1
    teams: int = 1
    ring: bool = False  # a team uses ring attention instead of Ulysses

    @property
    def members(self) -> list[range]:
        """The ranks of each team."""
        return spans(self.ranks, self.teams)

    @property
    def splits_tokens(self) -> bool:
        return self.ranks > self.teams

    def describe(self) -> str:
        parts = []
        if self.teams > 1:
            parts.append("the guidance passes side by side")
        if self.splits_tokens:
            sizes = " and ".join(str(len(team)) for team in self.members)
            method = "ring" if self.ring else "ulysses"
            parts.append(f"tokens split {sizes} ways by {method}")
        return ", ".join(parts)


def spans(count: int, parts: int) -> list[range]:
    """Divides `range(count)` into parts that are as even as possible, the longer ones first."""
    size, remainder = divmod(count, parts)
    sizes = [size + 1] * remainder + [size] * (parts - remainder)
    return [range(*ends) for ends in pairwise(accumulate(sizes, initial=0))]
