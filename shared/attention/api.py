"""The public attention functions: they check a call's arguments and run it in the chosen mode."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from shared.attention import arguments, pieces
from shared.attention.arguments import Counts, Window
from shared.attention.backend import Attended, Options
from shared.attention.registry import load_backend
from shared.attention.router import Attention
from shared.errors import UserError


def pay_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    mode: str = "sdpa",
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    causal: bool = False,
    window: Window | None = None,
    q_lens: Counts | None = None,
    k_lens: Counts | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
    return_lse: bool = False,
    on_fallback: Callable[[str], None] | None = None,
) -> Any:
    """Computes scaled dot-product attention with the backend that `mode` names.

    Tensors are (batch, tokens, heads, width). K and V may have fewer heads than Q, or a batch of 1.

    `mask` (True attends) and `bias` broadcast to (batch, heads, queries, keys). Query i sees keys up to i if `causal`,
    and i - left to i + right within `window`. A query that sees no key, or lies past `q_lens`, gives zeros.
    Returns the output, or with `return_lse` the pair of it and the log-sum-exp as (batch, heads, queries).
    `on_fallback` is told why, if `mode` has to hand the call to another backend.
    """
    all_none = mask is bias is window is q_lens is k_lens is scale is None
    if all_none and not (causal or dropout or return_lse):
        out = _plain_self_attention(mode, q, k, v)
        if out is not None:
            return out
    arguments.check_axes(q, k, v, ("batch", "tokens", "heads", "width"))
    arguments.check_tensors(q, k, v)
    arguments.check_numbers(scale, dropout)
    mask = None if mask is None else arguments.over_logits("mask", mask, q, k)
    bias = None if bias is None else arguments.over_logits("bias", bias, q, k)
    out, lse = _attend(
        Attention(mode, on_fallback), q, k, v, scale, causal, window, mask, bias, dropout, return_lse, q_lens, k_lens
    )
    return (out.contiguous(), lse) if return_lse else out.contiguous()


def pay_attention_packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Counts,
    cu_seqlens_k: Counts,
    *,
    mode: str = "sdpa",
    causal: bool = False,
    window: Window | None = None,
    scale: float | None = None,
    on_fallback: Callable[[str], None] | None = None,
) -> Tensor:
    """Computes attention for sequences of different lengths, packed end to end along one axis.

    Tensors are (tokens, heads, width), and sequence i is tokens cu_seqlens[i] up to cu_seqlens[i + 1].
    """
    arguments.check_axes(q, k, v, ("tokens", "heads", "width"))
    arguments.check_tensors(q[None], k[None], v[None])
    arguments.check_numbers(scale, 0.0)
    queries = arguments.spans("cu_seqlens_q", cu_seqlens_q, len(q))
    keys = arguments.spans("cu_seqlens_k", cu_seqlens_k, len(k))
    if len(queries) != len(keys):
        raise UserError(f"cu_seqlens_q has {len(queries)} sequences and cu_seqlens_k {len(keys)}. They must pair up.")
    attention = Attention(mode, on_fallback)
    out = q.new_zeros(q.shape)
    for rows, columns in zip(queries, keys, strict=True):
        sequence = q[None, rows], k[None, columns], v[None, columns]
        out[None, rows], _ = _attend(attention, *sequence, scale, causal, window)
    return out


def _plain_self_attention(mode: str, q: Tensor, k: Tensor, v: Tensor) -> Tensor | None:
    """The fast path for self-attention without options. Returns None if the call needs the general path.

    Such a call needs nothing rearranged, and skipping those steps saves most of the cost of routing it.
    """
    if not (type(q) is type(k) is type(v) is Tensor):
        return None
    shape, device = q.shape, q.device
    if not (shape == k.shape == v.shape and len(shape) == 4 and 0 not in shape):
        return None
    if not (q.dtype is k.dtype is v.dtype and device == k.device == v.device):
        return None
    if q.requires_grad or k.requires_grad or v.requires_grad:
        return None
    if not (q.is_contiguous() and k.is_contiguous() and v.is_contiguous()):
        return None
    if q.is_cuda and device.index != torch._C._cuda_getDevice():
        return None
    backend = load_backend(mode, device)
    options = Options(shape[3] ** -0.5)
    if backend.cannot_take(k, options):
        return None
    return backend.prepare(k, v, options)(q, 0)[0].contiguous()


def _attend(
    attention: Attention,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None,
    causal: bool,
    window: Window | None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    dropout: float = 0.0,
    lse: bool = False,
    q_lens: Counts | None = None,
    k_lens: Counts | None = None,
) -> Attended:
    """The general path: brings a checked call into the form that `Options` promises to backends, and runs it."""
    batch, queries, _, width = q.shape
    k_batch, keys, _, _ = k.shape
    scale = width**-0.5 if scale is None else float(scale)
    # Kernels find a row's largest logit before they scale it, which only works for a positive scale.
    if scale < 0:
        q, scale = -q, -scale
    elif scale == 0:
        q, scale = q * 0, 1.0
    sides = None if window is None else arguments.window_sides(window, causal, queries, keys)
    requires_grad = q.requires_grad or k.requires_grad or v.requires_grad or (bias is not None and bias.requires_grad)
    gradients = requires_grad and torch.is_grad_enabled()
    causal = bool(causal) and not sides  # a window's sides already include causality
    options = Options(scale, mask, bias, causal, sides, float(dropout), bool(lse), gradients)
    if k_batch != batch:
        k, v = k.repeat(batch, 1, 1, 1), v.repeat(batch, 1, 1, 1)
    q, k, v = _addressable(q), _addressable(k), _addressable(v)
    with _on_device_of(q):
        if q_lens is None and k_lens is None:
            return pieces.attend(attention, q, k, v, options)
        q_lens = arguments.lengths("q_lens", q_lens, batch, queries)
        k_lens = arguments.lengths("k_lens", k_lens, batch, keys, shared=k_batch == 1)
        return pieces.attend_within(attention, q, k, v, options, q_lens, k_lens)


def _addressable(x: Tensor) -> Tensor:
    """The tensor, copied if kernels could not address it: they need adjacent channels, and some use 32-bit offsets."""
    _, token_stride, _, channel_stride = x.stride()
    if channel_stride != 1:
        return x.clone(memory_format=torch.contiguous_format)
    return x if token_stride * x.shape[1] < 2**31 else x.contiguous()


def _on_device_of(x: Tensor) -> AbstractContextManager[object]:
    """Makes the tensor's GPU the current one, since Triton launches there wherever its arguments are."""
    return torch.cuda.device(x.get_device()) if x.is_cuda else nullcontext()
