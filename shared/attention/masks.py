"""Masks and biases as kernels need them. Both are [batch or 1, heads or 1, queries or 1, keys]."""

from math import inf

import torch
from torch import Tensor

from shared.attention.backend import Options

_ALIGNMENT = 16


def part_of(options: Options, batch: slice, rows: slice, columns: slice) -> Options:
    """The options with the mask and the bias sliced to these sequences, queries (rows) and keys (columns)."""

    def cut(x: Tensor | None) -> Tensor | None:
        if x is None:
            return None
        # An axis of size 1 is broadcast, so it stays whole.
        own_batch = batch if len(x) > 1 else slice(None)
        own_rows = rows if x.shape[2] > 1 else slice(None)
        return x[own_batch, :, own_rows, columns]

    return options._replace(mask=cut(options.mask), bias=cut(options.bias))


def band(rows: slice, columns: slice, left: int, right: int, device: torch.device) -> Tensor:
    """A sliding-window mask for these rows and columns: query i sees keys i - left to i + right."""
    diagonal = rows.start - columns.start
    ones = torch.ones(rows.stop - rows.start, columns.stop - columns.start, dtype=torch.bool, device=device)
    return ones.tril_(diagonal + right).triu_(diagonal - left)[None, None]


def seen_keys(mask: Tensor, key_heads: int) -> Tensor:
    """The keys that at least one query sees, as boolean [batch or 1, key heads or 1, keys]."""
    seen = mask.any(2)
    return seen if seen.shape[1] == 1 else seen.unflatten(1, (key_heads, -1)).any(2)


def without_unseen(x: Tensor, seen: Tensor) -> Tensor:
    """K or V with the tokens that no query sees replaced by the mean of the others.

    Those tokens may hold anything. This way they bring in no NaN, and do not widen an 8-bit scale.
    """
    seen = seen.transpose(1, 2)[..., None]
    total = x.detach().where(seen, 0).sum(1, keepdim=True, dtype=torch.float32)
    mean = (total / seen.sum(1, keepdim=True).clamp(min=1)).to(x.dtype)
    return x.where(seen, mean).contiguous()


def aligned(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy in `dtype` whose row stride is a multiple of 16 elements, as fused kernels require."""
    keys = x.shape[3]
    padded_keys = keys + -keys % _ALIGNMENT
    padded = x.new_zeros(*x.shape[:3], padded_keys, dtype=dtype)
    return padded[..., :keys].copy_(x)


def additive(options: Options, dtype: torch.dtype) -> tuple[Tensor | None, Tensor | None]:
    """The mask and the bias as one term to add to the logits, and the amount subtracted from each of its rows.

    Each row is shifted so that its maximum is zero. Then a large bias survives 16 bits, and no row is all -inf.
    """
    if options.mask is None:  # a bias always comes with a mask: see `pieces._masked_chunks`
        return None, None
    if options.bias is None:
        hidden = ~options.mask & options.mask.any(3, keepdim=True)
        return aligned(hidden, dtype).masked_fill_(hidden, -inf), None
    wide = torch.float64 if torch.float64 in (options.bias.dtype, dtype) else torch.float32
    bias = options.bias.to(wide).where(options.mask, -inf)
    peak = bias.detach().amax(3, keepdim=True)
    return aligned((bias - peak).where(peak != -inf, 0), dtype), peak[..., 0]
