"""Sparse-Linear Attention (arXiv 2509.24006), as TurboDiffusion's checkpoints were trained with it.

Each run of 128 queries attends exactly to its best blocks of keys. Linear attention over all keys is added, through a
learned projection. With phi a softmax over the channels, that branch is

    projection(phi(q) @ (phi(K).T @ V) / (phi(q) @ sum(phi(K)) + EPSILON))

It is computed in an equal form that needs fewer passes over the tokens. Each channel has a mass, sum(phi(K)) + EPSILON,
and a mean value, phi(K).T @ V / mass. A query mixes those means with the weights softmax(q + log(mass)). The weights
sum to 1, so the projection is applied to the few means, not to every token.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from shared.attention.sparse.method import Attend, Method, best_blocks, blocks_of, sum_pairs
from shared.attention.sparse.sparsity import LINEAR_PIECE
from shared.kernels.int8_attention.scheme import BLOCK

EPSILON = 1e-5


class Projection(NamedTuple):
    """A layer's `proj_l`, which all its heads share."""

    weight: Tensor  # [width, width]
    bias: Tensor


class _Summary(NamedTuple):
    """All that the linear branch keeps of K and V, in fp32."""

    log_mass: Tensor  # [batch, heads, channels]
    means: Tensor  # [batch, heads, channels, width]


class Sla(Method):
    """Keeps the top k key blocks for each two blocks of queries, and adds the linear branch."""

    def prepare(self, k: Tensor, v: Tensor) -> Attend:
        summary = _summarise(k, v)
        keys, k_means, _ = self.quantised(k, v)
        count = max(int(round(self.sparsity.density * len(self.sizes), 6)), 1)

        def attend(q: Tensor, offset: int, projection: Projection | None = None) -> Tensor:
            assert offset % (2 * BLOCK) == 0, "a chunk must not split a run of queries"
            sizes = self.sizes[blocks_of(q, offset), None]
            # Sums rank the key blocks as means do. Centring K, as the paper does, changes no rank either.
            q_sums = sum_pairs(self.means(q, offset) * sizes)
            chosen = best_blocks(q_sums @ k_means.mT, count).repeat_interleave(2, 2)[:, :, : len(sizes)]
            out = self.attend_chosen(q, keys, chosen)
            if projection is not None:
                _add_linear_branch(out, q, summary, projection)
            return out

        return attend


def _summarise(k: Tensor, v: Tensor) -> _Summary:
    batch, _, heads, width = k.shape
    dtype = torch.float32 if k.dtype == torch.float16 else k.dtype  # a piece's sums can overflow fp16
    mass = k.new_full((batch, heads, width), EPSILON, dtype=torch.float32)
    sums = k.new_zeros(batch, heads, width, width, dtype=torch.float32)
    for k_piece, v_piece in zip(k.split(LINEAR_PIECE, 1), v.split(LINEAR_PIECE, 1), strict=True):
        features = k_piece.softmax(3, dtype=dtype)
        mass += features.sum(1, dtype=torch.float32)
        sums += features.permute(0, 2, 3, 1) @ v_piece.to(dtype).transpose(1, 2)
        del features
    # A softmax ignores a shift, so the logarithms are centred on 0, where 16 bits round least.
    return _Summary((mass / mass.mean(2, keepdim=True)).log(), sums / mass[..., None])


def _add_linear_branch(out: Tensor, q: Tensor, summary: _Summary, projection: Projection) -> None:
    """Adds the branch to `out`, in place."""
    values = F.linear(summary.means, projection.weight.float(), projection.bias.float()).to(q.dtype)
    log_mass = summary.log_mass.to(q.dtype)
    for sample in range(len(q)):
        for out_piece, q_piece in zip(out[sample].split(LINEAR_PIECE), q[sample].split(LINEAR_PIECE), strict=True):
            weights = (q_piece + log_mass[sample]).softmax(2)
            out_piece.transpose(0, 1).baddbmm_(weights.transpose(0, 1), values[sample])
            del weights
