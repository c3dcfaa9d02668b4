"""arXiv 2310.01889: K and V go from rank to rank, each piece arriving while the one before is attended to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shared.attention.backend import Options
from shared.attention.router import Attention
from shared.parallel.group import Group


@dataclass(kw_only=True)
class RingAttention(Attention):
    """For one sample. No rank keeps another's piece, so they go round once for each chunk of queries."""

    team: Group
    counts: Sequence[int]  # each rank's tokens

    def prepare(self, k: Tensor, v: Tensor) -> Callable[[Tensor, int], Tensor]:
        own, options = torch.stack((k, v)), Options(k.shape[3] ** -0.5, lse=True)

        def attend(q: Tensor, offset: int) -> Tensor:
            piece, merged = own, None
            for hop in range(1, self.team.size + 1):
                arrived = self._pass_on(piece, hop) if hop < self.team.size else None
                merged = _merge(merged, *self.route(piece[0], piece[1], options)(q, 0))
                if arrived:
                    piece, arrived = arrived().view(2, 1, -1, *own.shape[3:]), None  # frees the piece that was sent
            assert merged is not None
            return merged[0].to(q.dtype)

        return attend

    def _pass_on(self, piece: Tensor, hop: int) -> Callable[[], Tensor]:
        rank, size = self.team.rank, self.team.size
        sent, received = [0] * size, [0] * size
        sent[(rank + 1) % size] = piece.numel()
        received[rank - 1] = piece.numel() // piece.shape[2] * self.counts[rank - hop]
        return self.team.swap(piece.flatten(), sent, received)


def _merge(merged: tuple[Tensor, Tensor] | None, out: Tensor, lse: Tensor | None) -> tuple[Tensor, Tensor]:
    """The output over both sets of keys, in fp32, and its log-sum-exp. Each set weighs as its sum of exponentials."""
    assert lse is not None
    lse = lse.transpose(1, 2)[..., None].float()
    if merged is None:
        return out.float(), lse
    before, lse_before = merged
    weight = torch.sigmoid(lse - lse_before)
    return before.mul_(1 - weight).addcmul_(out, weight), torch.logaddexp(lse_before, lse)
