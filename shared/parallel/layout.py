"""Who does what. Imports no torch."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

RING_MODES = "sdpa", "int8", "flash"  # those that give the log-sum-exp, by which a ring merges


@dataclass(frozen=True)
class Layout:
    """Each team takes one guidance pass, or the only team takes both. A team's ranks divide the tokens."""

    ranks: int = 1
    teams: int = 1
    ring: bool = False  # how a team attends, if not by Ulysses

    @property
    def members(self) -> list[range]:
        """Of each team."""
        return spans(self.ranks, self.teams)

    @property
    def splits_tokens(self) -> bool:
        return self.ranks > self.teams

    def describe(self) -> str:
        sizes = " and ".join(str(len(team)) for team in self.members)
        passes = ["the guidance passes side by side"] * (self.teams > 1)
        tokens = [f"tokens split {sizes} ways by {'ring' if self.ring else 'ulysses'}"] * self.splits_tokens
        return ", ".join(passes + tokens)


def spans(count: int, parts: int) -> list[range]:
    """As even as can be, the longer ones first."""
    sizes = (count // parts + (part < count % parts) for part in range(parts))
    return [range(*ends) for ends in pairwise(accumulate(sizes, initial=0))]
