"""The base class of the sparse methods: token order, block means, the kernel call, and a count of computed blocks."""

from collections.abc import Callable
from math import prod
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from shared.attention.backends.int8 import kernels_for
from shared.attention.modes import modes
from shared.attention.sparse.sparsity import Grid, Sparsity
from shared.kernels.int8_attention.scheme import BLOCK

Attend = Callable[..., Tensor]  # takes a chunk of queries and the index of its first query, a multiple of BLOCK


class Method:
    """A sparse attention method, set up for one token grid.

    A method may reorder and pad the tokens. A slot is a position in that order, and a block is `BLOCK` consecutive
    slots. Tensors are [batch, slots, heads, width].

    All host-to-device copies happen in the constructor, so a CUDA graph can capture `prepare` and its result.
    """

    def __init__(self, sparsity: Sparsity, grid: Grid, device: torch.device) -> None:
        self.sparsity = sparsity
        self.kernels, variant = kernels_for(device)
        self.variant = variant.sparse
        self.tally = torch.zeros(2, dtype=torch.int64, device=device)  # blocks computed, and blocks in all
        self.order: Tensor | None = None  # the token in each slot; None if tokens are not reordered
        self.places: Tensor | None = None  # the slot of each token
        self.real: Tensor | None = None  # a mask of the slots that hold tokens; None if there is no padding
        real = torch.ones(prod(grid), dtype=torch.bool)
        order = self.arrange(grid)
        if order is not None:
            real = order >= 0
            self.order = order.clamp(min=0).to(device)
            self.places = order.argsort()[-prod(grid) :].to(device)  # the padding, -1, sorts first
            self.real = None if real.all() else real.to(device)
        # The number of real tokens in each block.
        self.sizes = torch.stack([block.sum() for block in real.split(BLOCK)]).to(device, torch.int32)

    def arrange(self, grid: Grid) -> Tensor | None:
        """The token in each slot, or None to keep the grid's order.

        Padding is -1. It comes after a block's real tokens, and must fill the last block too.
        """
        return None

    def prepare(self, k: Tensor, v: Tensor) -> Attend:
        """Prepares K and V for chunks of queries. The result must not keep them alive: chunks reuse their memory."""
        raise NotImplementedError

    def quantised(self, k: Tensor, v: Tensor) -> tuple[Any, Tensor, Tensor]:
        """K and V quantised for the kernel, then the block means of K and of V, shaped as by `means`."""
        sums = k.new_empty(2, len(k), k.shape[2], len(self.sizes), k.shape[3], dtype=torch.float32)
        keys = self.kernels.prepare(k, v, self.variant, seen=self.real, sums=sums)
        k_means, v_means = sums.div_(self.sizes[:, None])
        return keys, k_means, v_means

    def attend_chosen(self, q: Tensor, keys: Any, chosen: Tensor) -> Tensor:
        """Runs the kernel on the pairs of query block and key block that the boolean `chosen` marks."""
        out: Tensor
        out, count = self.kernels.attend_blocks(q, keys, q.shape[3] ** -0.5, chosen, self.sizes)
        self.tally[0].add_(count)
        self.tally[1].add_(chosen.numel())
        return out

    def means(self, x: Tensor, offset: int) -> Tensor:
        """The mean of each block's real tokens, as fp32 [batch, heads, blocks, width]. Makes no copy of x."""
        tokens = x.shape[1]
        in_full_blocks = tokens // BLOCK * BLOCK
        blocks = x[:, :in_full_blocks].unflatten(1, (tokens // BLOCK, BLOCK))
        sizes = self.sizes[blocks_of(x, offset), None, None]
        if self.real is not None:
            # Dividing by BLOCK keeps the sums within fp16's range.
            real = self.real[offset : offset + tokens].view(-1, 1, BLOCK).to(x.dtype) / BLOCK
            sums = (real @ blocks.flatten(3)).view(len(x), -1, *x.shape[2:]).float() * BLOCK
        else:
            sums = blocks.sum(2, dtype=torch.float32)
            if in_full_blocks < tokens:
                sums = torch.cat((sums, x[:, in_full_blocks:].sum(1, keepdim=True, dtype=torch.float32)), 1)
        return (sums / sizes).transpose(1, 2)


def blocks_of(x: Tensor, offset: int) -> slice:
    """The blocks covered by a chunk that starts at slot `offset`."""
    end = offset + x.shape[1]
    return slice(offset // BLOCK, (end + BLOCK - 1) // BLOCK)


def sum_pairs(x: Tensor) -> Tensor:
    """Adds up neighbouring blocks of [..., blocks, width] in twos. An odd last block stays as it is."""
    return F.pad(x, (0, 0, 0, x.shape[-2] % 2)).unflatten(-2, (-1, 2)).sum(-2)


def best_blocks(scores: Tensor, count: int) -> Tensor:
    """A boolean mask of the `count` highest scores in each row."""
    best = scores.topk(count, sorted=False).indices
    return torch.zeros(scores.shape, dtype=torch.bool, device=scores.device).scatter_(-1, best, True)


def load_method(sparsity: Sparsity, grid: Grid, device: torch.device) -> Method:
    """Imports the method that `sparsity` names, and sets it up for a grid."""
    method: Method = resolve_name(modes()[sparsity.mode].loader)(sparsity, grid, device)
    return method
