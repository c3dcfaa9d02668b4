"""One rank's portion of a clip."""

from math import ceil
from typing import TypeVar

from torch import Tensor

from shared.attention.router import Attention
from shared.parallel.layout import spans
from shared.parallel.portion import Portion
from shared.parallel.rank_groups import RankGroups
from shared.parallel.ring import RingAttention
from shared.parallel.ulysses import Ulysses

T = TypeVar("T")


class Split(Portion):
    """The `Portion` of one rank among several: a share of the tokens, of the guidance passes, or of both."""

    def __init__(self, groups: RankGroups, tokens: int) -> None:
        self._groups = groups
        shares = spans(tokens, groups.team.size)
        self._counts = [len(share) for share in shares]
        if groups.team.size > 1:
            own = shares[groups.team.rank]
            self.tokens = slice(own.start, own.stop)

    def attention(self, alone: Attention) -> Attention:
        if self._groups.team.size == 1:
            return alone
        kind = RingAttention if self._groups.layout.ring else Ulysses
        team = self._groups.team
        return kind(alone.mode, alone.on_fallback, alone.ran, alone.shape, team=team, counts=self._counts)

    def chunk(self, wanted: int) -> int:
        """A size that gives all ranks equally many chunks, since every chunk is an exchange."""
        while len({ceil(count / wanted) for count in self._counts}) > 1:
            wanted += 1
        return wanted

    def samples(self, count: int) -> range:
        """The samples of this rank's team. A team that would have none repeats the first."""
        layout = self._groups.layout
        rank = self._groups.everyone.rank
        shares = zip(layout.members, spans(count, layout.teams), strict=True)
        own = next(samples for team, samples in shares if rank in team)
        return own or range(1)

    def join_tokens(self, rows: Tensor) -> Tensor:
        return self._groups.team.gather(rows, self._counts) if self._groups.team.size > 1 else rows

    def join_samples(self, results: Tensor, count: int) -> Tensor:
        layout = self._groups.layout
        if layout.teams == 1:
            return results
        # All ranks of a team hold the same results, so only its first sends them.
        counts = [0] * layout.ranks
        for team, samples in zip(layout.members, spans(count, layout.teams), strict=True):
            counts[team[0]] = len(samples)
        return self._groups.everyone.gather(results, counts)

    def agreed(self, decision: T) -> T:
        return self._groups.collect(decision)[0]
