"""What the sparse methods share: the order of tokens, means over blocks, the kernel, and a count of its work."""

from collections.abc import Callable
from math import prod
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor

from shared.attention.backends.int8 import kernels_for
from shared.attention.modes import modes
from shared.attention.sparse.sparsity import Grid, Sparsity
from shared.kernels.int8_attention.scheme import BLOCK

Attend = Callable[..., Tensor]  # takes a chunk of queries and the position of its first, a multiple of BLOCK


class Method:
    """One method on one grid. Tensors are [batch, slots, heads, width], in the method's `order`.

    All that comes from the host is made here, so `prepare` and its result can be recorded in a graph.
    """

    def __init__(self, sparsity: Sparsity, grid: Grid, device: torch.device) -> None:
        self.sparsity = sparsity
        self.kernels, variant = kernels_for(device)
        self.variant = variant.sparse
        self.tally = torch.zeros(2, dtype=torch.int64, device=device)  # blocks computed, and blocks in all
        self.order: Tensor | None = None  # the token in each slot, unless that is the grid's own order
        self.places: Tensor | None = None  # the slot of each token
        self.real: Tensor | None = None  # the slots that are not padding, if any is
        real = torch.ones(prod(grid), dtype=torch.bool)
        if (order := self.arrange(grid)) is not None:
            real = order >= 0
            self.order, self.places = order.clamp(min=0).to(device), order.argsort()[-prod(grid) :].to(device)
            self.real = None if real.all() else real.to(device)
        self.sizes = torch.stack([block.sum() for block in real.split(BLOCK)]).to(device, torch.int32)

    def arrange(self, grid: Grid) -> Tensor | None:
        """The token in each slot. Padding is -1; it follows a block's tokens, and fills the last block too."""
        return None

    def prepare(self, k: Tensor, v: Tensor) -> Attend:
        """The result must not keep K or V alive, as their memory serves the chunks."""
        raise NotImplementedError

    def quantised(self, k: Tensor, v: Tensor) -> tuple[Any, Tensor, Tensor]:
        """The kernel's form of K and V, and the `means` of each."""
        sums = k.new_empty(2, len(k), k.shape[2], len(self.sizes), k.shape[3], dtype=torch.float32)
        keys = self.kernels.prepare(k, v, self.variant, seen=self.real, sums=sums)
        k_means, v_means = sums.div_(self.sizes[:, None])
        return keys, k_means, v_means

    def attend_chosen(self, q: Tensor, keys: Any, chosen: Tensor) -> Tensor:
        out: Tensor
        out, count = self.kernels.attend_blocks(q, keys, q.shape[3] ** -0.5, chosen, self.sizes)
        self.tally[0].add_(count)
        self.tally[1].add_(chosen.numel())
        return out

    def means(self, x: Tensor, offset: int) -> Tensor:
        """Over each block's real tokens, as fp32 [batch, heads, blocks, width]. Makes no copy of x."""
        tokens = x.shape[1]
        whole = tokens // BLOCK * BLOCK
        blocks = x[:, :whole].unflatten(1, (tokens // BLOCK, BLOCK))
        sizes = self.sizes[blocks_of(x, offset), None, None]
        if self.real is not None:
            real = self.real[offset : offset + tokens].view(-1, 1, BLOCK).to(x.dtype) / BLOCK  # keeps fp16 in range
            sums = (real @ blocks.flatten(3)).view(len(x), -1, *x.shape[2:]).float() * BLOCK
        else:
            sums = blocks.sum(2, dtype=torch.float32)
            if whole < tokens:
                sums = torch.cat((sums, x[:, whole:].sum(1, keepdim=True, dtype=torch.float32)), 1)
        return (sums / sizes).transpose(1, 2)


def blocks_of(x: Tensor, offset: int) -> slice:
    return slice(offset // BLOCK, -(-(offset + x.shape[1]) // BLOCK))


def best_blocks(scores: Tensor, count: int) -> Tensor:
    best = scores.topk(count, sorted=False).indices
    return torch.zeros(scores.shape, dtype=torch.bool, device=scores.device).scatter_(-1, best, True)


def load_method(sparsity: Sparsity, grid: Grid, device: torch.device) -> Method:
    method: Method = resolve_name(modes()[sparsity.mode].loader)(sparsity, grid, device)
    return method
