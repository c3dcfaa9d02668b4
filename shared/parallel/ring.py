"""Ring attention (arXiv 2310.01889): each rank's piece of K and V travels round the ranks.

The next piece arrives while the current one is attended to.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shared.attention.backend import Options
from shared.attention.router import Attention
from shared.parallel.group import Group


@dataclass(kw_only=True)
class RingAttention(Attention):
    """Attention over all ranks' tokens, for one sample.

    No rank keeps another's piece, so the pieces go round once for each chunk of queries.
    """

    team: Group
    counts: Sequence[int]  # each rank's tokens

    def prepare(self, k: Tensor, v: Tensor) -> Callable[[Tensor, int], Tensor]:
        own = torch.stack((k, v))
        options = Options(k.shape[3] ** -0.5, lse=True)

        def attend(q: Tensor, offset: int) -> Tensor:
            piece = own
            merged = None
            for hop in range(1, self.team.size + 1):
                wait = self._pass_on(piece, hop) if hop < self.team.size else None
                merged = _merge(merged, *self.route(piece[0], piece[1], options)(q, 0))
                if wait:
                    piece = wait().view(2, 1, -1, *own.shape[3:])
                    wait = None  # frees the piece that was sent
            assert merged is not None
            return merged[0].to(q.dtype)

        return attend

    def _pass_on(self, piece: Tensor, hop: int) -> Callable[[], Tensor]:
        """Starts to send a piece to the next rank and to receive one from the previous rank."""
        rank = self.team.rank
        size = self.team.size
        sent = [0] * size
        received = [0] * size
        sent[(rank + 1) % size] = piece.numel()
        per_token = piece.numel() // piece.shape[2]
        received[rank - 1] = per_token * self.counts[rank - hop]
        return self.team.swap(piece.flatten(), sent, received)


def _merge(merged: tuple[Tensor, Tensor] | None, out: Tensor, lse: Tensor | None) -> tuple[Tensor, Tensor]:
    """Merges attention over two sets of keys, each weighted by its sum of exponentials.

    Returns the output in fp32, and its log-sum-exp.
    """
    assert lse is not None
    lse = lse.transpose(1, 2)[..., None].float()
    if merged is None:
        return out.float(), lse
    before, lse_before = merged
    weight = torch.sigmoid(lse - lse_before)
    return before.mul_(1 - weight).addcmul_(out, weight), torch.logaddexp(lse_before, lse)
