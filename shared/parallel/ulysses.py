"""arXiv 2309.14509: a rank trades its tokens of every head for every token of its heads, attends, and trades back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shared.attention.router import Attention
from shared.parallel.group import Group
from shared.parallel.layout import spans


@dataclass(kw_only=True)
class Ulysses(Attention):
    """For one sample. All ranks must send their queries in chunks that start at the same offsets."""

    team: Group
    counts: Sequence[int]  # each rank's tokens

    def prepare(self, k: Tensor, v: Tensor) -> Callable[[Tensor, int], Tensor]:
        heads = [len(span) for span in spans(k.shape[2], self.team.size)]
        k, v = (self._to_heads(x, heads, self.counts) for x in (k, v))
        # With more ranks than heads, some only pass their tokens on.
        attend = super().prepare(k, v) if heads[self.team.rank] else lambda q, offset: q
        own = self.counts[self.team.rank]

        def attend_across(q: Tensor, offset: int) -> Tensor:
            is_last = offset + q.shape[1] == own
            counts = [count - offset if is_last else q.shape[1] for count in self.counts]
            return self._to_tokens(attend(self._to_heads(q, heads, counts), 0), heads, counts)

        return attend_across

    def _to_heads(self, x: Tensor, heads: list[int], counts: Sequence[int]) -> Tensor:
        (_, tokens, _, width), own = x.shape, heads[self.team.rank]
        flat, sent = x.new_empty(x.numel()), [tokens * share * width for share in heads]
        for run, part in zip(flat.split(sent), x.split(heads, 2), strict=True):
            run.view(part.shape).copy_(part)
        return self.team.swap(flat, sent, [count * own * width for count in counts])().view(1, sum(counts), own, width)

    def _to_tokens(self, x: Tensor, heads: list[int], counts: Sequence[int]) -> Tensor:
        (_, _, own, width), tokens = x.shape, counts[self.team.rank]
        received = [tokens * share * width for share in heads]
        flat = self.team.swap(x.contiguous().flatten(), [count * own * width for count in counts], received)()
        runs = zip(flat.split(received), heads, strict=True)
        return torch.cat([run.view(1, tokens, share, width) for run, share in runs], 2)
