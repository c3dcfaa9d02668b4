"""Ulysses attention (arXiv 2309.14509).

A rank exchanges its tokens of every head for every token of its heads, attends, and exchanges back.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shared.attention.router import Attention
from shared.parallel.group import Group
from shared.parallel.layout import spans


@dataclass(kw_only=True)
class Ulysses(Attention):
    """Attention over all ranks' tokens, for one sample. All ranks' chunks must start at the same offsets."""

    team: Group
    counts: Sequence[int]  # each rank's tokens

    def prepare(self, k: Tensor, v: Tensor) -> Callable[[Tensor, int], Tensor]:
        heads = [len(span) for span in spans(k.shape[2], self.team.size)]
        k = self._to_heads(k, heads, self.counts)
        v = self._to_heads(v, heads, self.counts)
        # With more ranks than heads, some only pass their tokens on.
        attend = super().prepare(k, v) if heads[self.team.rank] else lambda q, offset: q
        own = self.counts[self.team.rank]

        def attend_across(q: Tensor, offset: int) -> Tensor:
            is_last = offset + q.shape[1] == own
            counts = [count - offset if is_last else q.shape[1] for count in self.counts]
            return self._to_tokens(attend(self._to_heads(q, heads, counts), 0), heads, counts)

        return attend_across

    def _to_heads(self, x: Tensor, heads: list[int], counts: Sequence[int]) -> Tensor:
        """From this rank's tokens of all heads to all tokens of its heads. `heads` and `counts` are by rank."""
        _, tokens, _, width = x.shape
        own = heads[self.team.rank]
        flat = x.new_empty(x.numel())
        sent = [tokens * share * width for share in heads]
        for piece, part in zip(flat.split(sent), x.split(heads, 2), strict=True):
            piece.view(part.shape).copy_(part)
        received = [count * own * width for count in counts]
        return self.team.swap(flat, sent, received)().view(1, sum(counts), own, width)

    def _to_tokens(self, x: Tensor, heads: list[int], counts: Sequence[int]) -> Tensor:
        """The inverse of `_to_heads`."""
        _, _, own, width = x.shape
        tokens = counts[self.team.rank]
        received = [tokens * share * width for share in heads]
        sent = [count * own * width for count in counts]
        flat = self.team.swap(x.contiguous().flatten(), sent, received)()
        pieces = zip(flat.split(received), heads, strict=True)
        return torch.cat([piece.view(1, tokens, share, width) for piece, share in pieces], 2)
