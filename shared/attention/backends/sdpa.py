"""PyTorch's own attention: exact, present on every device, and able to take any call."""

from math import inf
from typing import get_args

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_efficient_attention
from torch.nn import functional as F

from shared.attention.arguments import FLOATS
from shared.attention.backend import Attend, Attended, Backend, Feature, Options
from shared.attention.masks import additive, band

_LOGITS_AT_ONCE = 2**25
_WRONG_WHEN_WIDE = ("gfx1100", "gfx1151")


def prepare(k: Tensor, v: Tensor, options: Options) -> Attend:
    k, v = k.transpose(1, 2), v.transpose(1, 2)
    bias, row_shift = additive(options, k.dtype)

    def attend(q: Tensor, offset: int) -> Attended:
        run = _run if q.shape[2] == k.shape[1] else _run_grouped
        out, lse = run(q.transpose(1, 2), k, v, bias, options)
        if lse is not None and row_shift is not None:
            lse = lse + row_shift.to(lse.dtype)
        return out.transpose(1, 2), lse

    return attend


def _run_grouped(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, options: Options) -> Attended:
    """Grouped-query attention, as one call for each of the query heads that share a key head.

    With `enable_gqa`, torch would give up its fused kernels when there is a mask, in fp32, or on old GPUs.
    """
    group = q.shape[1] // k.shape[1]
    results = []
    for member in range(group):
        own_bias = bias if bias is None or bias.shape[1] == 1 else bias[:, member::group]
        results.append(_run(q[:, member::group], k, v, own_bias, options))
    lses = [lse for _, lse in results if lse is not None]
    out = torch.stack([out for out, _ in results], 2).flatten(1, 2)
    return out, torch.stack(lses, 2).flatten(1, 2) if lses else None


def _run(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, options: Options) -> Attended:
    """Picks the torch kernel for a call, and runs it. Tensors are [batch, heads, tokens, width].

    SDPA does not return the LSE. The operators behind it do, but without its gradient.
    """
    scale, causal, dropout = options.scale, options.causal, options.dropout
    if not options.lse and (bias is None or not q.is_cuda):
        return F.scaled_dot_product_attention(q, k, v, bias, dropout, causal, scale=scale), None
    if (options.lse and options.gradients) or (bias is not None and fused_masks_are_wrong(q)):
        return _run_unfused(q, k, v, bias, options)
    if q.is_cpu and not dropout:
        return torch._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, causal, attn_mask=bias, scale=scale)
    full = None if bias is None else bias.expand(*q.shape[:3], -1)
    if q.is_cuda and can_use_efficient_attention(SDPAParams(q, k, v, full, dropout, causal, False)):
        # Unlike cuDNN, this kernel needs no compiling for each new shape of mask.
        out, lse, *_ = torch.ops.aten._scaled_dot_product_efficient_attention(
            q, k, v, full, options.lse or options.gradients, dropout, causal, scale=scale
        )
        return out, lse[..., : q.shape[2]] if options.lse else None  # its rows are padded
    return _run_unfused(q, k, v, bias, options)


def _run_unfused(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, options: Options) -> Attended:
    """Attention as matmuls and a softmax, in fp32 or wider, in chunks of at most `_LOGITS_AT_ONCE` logits."""
    wide = torch.promote_types(q.dtype, torch.float32)
    k, v = k.to(wide), v.to(wide)
    batch, heads, queries, _ = q.shape
    keys = k.shape[2]
    step = max(_LOGITS_AT_ONCE // (batch * heads * keys), 1)
    outs, lses = [], []
    for start in range(0, queries, step):
        rows = slice(start, min(start + step, queries))
        logits = q[:, :, rows].to(wide) * options.scale @ k.mT
        if bias is not None:
            logits = logits + bias.expand(-1, -1, queries, -1)[:, :, rows]
        if options.causal:
            logits = logits.where(band(rows, slice(0, keys), queries, 0, q.device), -inf)
        outs.append((F.dropout(logits.softmax(3), options.dropout) @ v).to(q.dtype))
        lses.append(logits.logsumexp(3))
    return torch.cat(outs, 2), torch.cat(lses, 2) if options.lse else None


def fused_masks_are_wrong(q: Tensor) -> bool:
    """Whether the fused kernels mishandle masks here, as reported for heads of width 512 on two AMD chips."""
    if not (torch.version.hip and q.is_cuda and q.shape[3] >= 512):
        return False
    return bool(torch.cuda.get_device_properties(q.device).gcnArchName.startswith(_WRONG_WHEN_WIDE))


def load(device: torch.device) -> Backend:
    # Callers emulate these three: a window by a mask, `k_lens` by slicing, and `seen` by replacing the unseen keys.
    features = set(get_args(Feature)) - {"window", "k_lens", "seen"}
    return Backend("sdpa", prepare, features, FLOATS)
