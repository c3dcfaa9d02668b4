"""Masks and biases as kernels need them. Both are [batch or 1, heads or 1, queries or 1, keys]."""

from math import inf

import torch
from torch import Tensor

from shared.attention.backend import Options

_ALIGNMENT = 16


def part_of(options: Options, batch: slice, rows: slice, columns: slice) -> Options:
    def cut(x: Tensor | None) -> Tensor | None:
        if x is None:
            return None
        return x[batch if len(x) > 1 else slice(None), :, rows if x.shape[2] > 1 else slice(None), columns]

    return options._replace(mask=cut(options.mask), bias=cut(options.bias))


def band(rows: slice, columns: slice, left: int, right: int, device: torch.device) -> Tensor:
    shift = rows.start - columns.start
    ones = torch.ones(rows.stop - rows.start, columns.stop - columns.start, dtype=torch.bool, device=device)
    return ones.tril_(shift + right).triu_(shift - left)[None, None]


def seen_keys(mask: Tensor, key_heads: int) -> Tensor:
    seen = mask.any(2)
    return seen if seen.shape[1] == 1 else seen.unflatten(1, (key_heads, -1)).any(2)


def without_unseen(x: Tensor, seen: Tensor) -> Tensor:
    """Keys that no query sees become the mean of the rest: no NaN, and nothing that would widen an 8-bit scale."""
    seen = seen.transpose(1, 2)[..., None]
    total = x.detach().where(seen, 0).sum(1, keepdim=True, dtype=torch.float32)
    return x.where(seen, (total / seen.sum(1, keepdim=True).clamp(min=1)).to(x.dtype)).contiguous()


def aligned(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy whose rows start on the boundaries that fused kernels demand."""
    keys = x.shape[3]
    return x.new_zeros(*x.shape[:3], keys + -keys % _ALIGNMENT, dtype=dtype)[..., :keys].copy_(x)


def additive(options: Options, dtype: torch.dtype) -> tuple[Tensor | None, Tensor | None]:
    """The mask and the bias as one term of the logits, and what was taken from each row of it.

    Rows are shifted to peak at zero, so that a large bias survives 16 bits and no row is all -inf.
    """
    if options.mask is None:  # the router adds one to every bias
        return None, None
    if options.bias is None:
        hidden = ~options.mask & options.mask.any(3, keepdim=True)
        return aligned(hidden, dtype).masked_fill_(hidden, -inf), None
    wide = torch.float64 if torch.float64 in (options.bias.dtype, dtype) else torch.float32
    bias = options.bias.to(wide).where(options.mask, -inf)
    peak = bias.detach().amax(3, keepdim=True)
    return aligned((bias - peak).where(peak != -inf, 0), dtype), peak[..., 0]
