"""One rank's portion of a clip."""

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
    def __init__(self, crew: RankGroups, tokens: int) -> None:
        self._crew, runs = crew, spans(tokens, crew.team.size)
        self._counts = [len(run) for run in runs]
        if crew.team.size > 1:
            self.tokens = slice(runs[crew.team.rank].start, runs[crew.team.rank].stop)

    def attention(self, alone: Attention) -> Attention:
        if self._crew.team.size == 1:
            return alone
        kind = RingAttention if self._crew.layout.ring else Ulysses
        return kind(alone.mode, alone.on_fallback, alone.ran, alone.shape, team=self._crew.team, counts=self._counts)

    def chunk(self, wanted: int) -> int:
        """Every chunk is an exchange, so a rank's one token more must not make a chunk of its own."""
        while len({-(-count // wanted) for count in self._counts}) > 1:
            wanted += 1
        return wanted

    def samples(self, count: int) -> range:
        """A team that would have none repeats the first."""
        layout, rank = self._crew.layout, self._crew.everyone.rank
        shares = zip(layout.members, spans(count, layout.teams), strict=True)
        return next(samples for team, samples in shares if rank in team) or range(1)

    def join_tokens(self, rows: Tensor) -> Tensor:
        return self._crew.team.gather(rows, self._counts) if self._crew.team.size > 1 else rows

    def join_samples(self, results: Tensor, count: int) -> Tensor:
        layout = self._crew.layout
        if layout.teams == 1:
            return results
        counts = [0] * layout.ranks
        for team, samples in zip(layout.members, spans(count, layout.teams), strict=True):
            counts[team[0]] = len(samples)
        return self._crew.everyone.gather(results, counts)

    def agreed(self, decision: T) -> T:
        return self._crew.collect(decision)[0]
