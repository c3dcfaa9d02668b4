"""Validates and normalises the arguments of an attention call."""

from collections.abc import Sequence
from itertools import pairwise
from math import isfinite
from numbers import Real
from operator import index

import torch
from torch import Tensor

from shared.errors import UserError

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)

Counts = Sequence[int] | Tensor
Window = tuple[int | None, int | None]


def check_axes(q: Tensor, k: Tensor, v: Tensor, axes: tuple[str, ...]) -> None:
    """Checks that Q, K and V are tensors with these axes."""
    for name, x in (("q", q), ("k", k), ("v", v)):
        if not isinstance(x, Tensor) or x.ndim != len(axes):
            raise UserError(f"{name} must be a tensor of ({', '.join(axes)}), not {_described(x)}.")


def check_tensors(q: Tensor, k: Tensor, v: Tensor) -> None:
    """Checks that Q, K and V have compatible shapes, and the same dtype and device."""
    batch, _, heads, width = q.shape
    k_batch, _, k_heads, k_width = k.shape
    if k.shape != v.shape:
        raise UserError(f"k and v must have one shape, not {list(k.shape)} and {list(v.shape)}.")
    if width != k_width or not width:
        raise UserError(f"q and k must have heads of one width above 0, not {width} and {k_width}.")
    if not k_heads or heads % k_heads:
        raise UserError(f"k's {k_heads} heads must divide q's {heads}. Tensors are (batch, tokens, heads, width).")
    if k_batch not in (batch, 1):
        raise UserError(f"k and v must have q's batch of {batch}, or 1, not {k_batch}.")
    if not q.dtype == k.dtype == v.dtype or q.dtype not in FLOATS:
        raise UserError(f"q, k and v must share a float type of 16 bits or more, not {q.dtype}, {k.dtype}, {v.dtype}.")
    if not q.device == k.device == v.device:
        raise UserError(f"q, k and v must be on one device, not {q.device}, {k.device} and {v.device}.")


def check_numbers(scale: float | None, dropout: float) -> None:
    if scale is not None and not (isinstance(scale, (float, Real)) and isfinite(scale)):
        raise UserError(f"scale must be a finite number or None, not {scale!r}.")
    if not (isinstance(dropout, (float, Real)) and 0 <= dropout < 1):
        raise UserError(f"dropout must be at least 0 and below 1, not {dropout!r}.")


def over_logits(name: str, x: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """Validates a mask or a bias, and returns it as [batch or 1, heads or 1, queries or 1, keys] on Q's device."""
    if name == "mask" and not (isinstance(x, Tensor) and x.dtype == torch.bool):
        raise UserError(f"mask must be a boolean tensor, not {_described(x)}. Pass numbers to add as bias.")
    if name == "bias" and not (isinstance(x, Tensor) and x.dtype in FLOATS):
        raise UserError(f"bias must be a floating-point tensor, not {_described(x)}. Pass booleans as mask.")
    full = [len(q), q.shape[2], q.shape[1], k.shape[1]]
    trailing_sizes = zip(x.shape[::-1], full[::-1], strict=False)
    if x.ndim > 4 or any(size not in (1, wanted) for size, wanted in trailing_sizes):
        raise UserError(f"{name} of shape {list(x.shape)} must broadcast to (batch, heads, queries, keys): {full}.")
    x = x[(None,) * (4 - x.ndim)]  # adds the missing leading axes
    if not x.requires_grad:
        # An axis of stride 0 only repeats its first element, so it shrinks to size 1.
        x = x[tuple(slice(None if stride else 1) for stride in x.stride())]
    return x.to(q.device).expand(-1, -1, -1, full[3])


def window_sides(window: Window, causal: bool, queries: int, keys: int) -> tuple[int, int]:
    """How many keys a query sees to its left and to its right, clamped to the sequence."""
    try:
        left, right = (max(queries, keys) if side is None else index(side) for side in window)
    except (TypeError, ValueError):
        left = right = -1
    if left < 0 or right < 0:
        raise UserError(f"window must be (left, right), each a whole number from 0 or None for no limit, not {window}.")
    if causal:
        right = 0
    return min(left, queries), min(right, keys)


def lengths(name: str, given: Counts | None, batch: int, tokens: int, shared: bool = False) -> list[int]:
    """One validated length for each sequence. If the whole batch shares one tensor (`shared`), one length is enough."""
    if given is None:
        return [tokens] * batch
    counts = _whole_numbers(name, given)
    if shared and len(counts) == 1:
        counts *= batch
    if len(counts) != batch or not all(0 <= count <= tokens for count in counts):
        raise UserError(f"{name} must hold {batch} lengths from 0 to {tokens}, not {counts}.")
    return counts


def spans(name: str, given: Counts, tokens: int) -> list[slice]:
    """The slice of each packed sequence, from the cumulative lengths."""
    offsets = _whole_numbers(name, given)
    if not offsets or offsets[0] or offsets[-1] > tokens or offsets != sorted(offsets):
        raise UserError(f"{name} must rise from 0 to at most the {tokens} tokens given, not {offsets}.")
    return [slice(start, stop) for start, stop in pairwise(offsets)]


def _whole_numbers(name: str, given: Counts) -> list[int]:
    try:
        return [index(count) for count in (given.tolist() if isinstance(given, Tensor) else given)]
    except TypeError:
        raise UserError(f"{name} must be a list or a 1-D tensor of whole numbers, not {given}.") from None


def _described(x: object) -> str:
    return f"{x.dtype} of shape {list(x.shape)}" if isinstance(x, Tensor) else f"a {type(x).__name__}"
