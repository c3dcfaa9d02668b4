"""8-bit attention in plain PyTorch, rounding where the kernels round."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from shared.kernels.int8_attention.scheme import LOG2_P_RANGE, V_RANGE, Variant, padded_width, rotation
from shared.kernels.plain import SMALLEST_PEAK, quantise

_LOGITS_AT_ONCE = 2**24


@dataclass(frozen=True)
class Keys:
    """Rounded K and V as fp32, [batch, heads, padded tokens, width]."""

    k: Tensor
    v: Tensor
    k_mean: Tensor
    v_mean: Tensor
    live: Tensor
    variant: Variant


def _rotate(x: Tensor) -> Tensor:
    return x @ rotation(padded_width(x.shape[-1]), x.device)[: x.shape[-1]].float()


def prepare(k: Tensor, v: Tensor, variant: Variant, lengths: Tensor | None = None, seen: Tensor | None = None) -> Keys:
    batch, tokens, heads, _ = k.shape
    live = torch.ones(batch, heads, tokens, dtype=torch.bool, device=k.device)
    if lengths is not None:
        live &= torch.arange(tokens, device=k.device) < lengths[:, None, None]
    if seen is not None:
        live &= seen
    padding = -tokens % variant.keys
    count = live.sum(2).clamp(min=1)[..., None, None]

    def centre(x: Tensor) -> tuple[Tensor, Tensor]:
        x = torch.where(live[..., None], x.transpose(1, 2).float(), 0)
        mean = x.sum(2, keepdim=True) / count
        return F.pad(torch.where(live[..., None], x - mean, 0), (0, 0, 0, padding)), mean

    (k, k_mean), (v, v_mean) = centre(k), centre(v)
    k = _rotate(k)
    k = quantise(k.reshape(batch, heads, -1, variant.keys * k.shape[-1]), torch.int8).float().view(k.shape)
    v_scale = v.abs().amax(2, keepdim=True).clamp(min=SMALLEST_PEAK) / V_RANGE
    v = (v / v_scale).to(variant.value_dtype).float() * v_scale
    return Keys(k, v, k_mean, v_mean - v.sum(2, keepdim=True) / count, F.pad(live, (0, padding)), variant)


def attend(
    q: Tensor, keys: Keys, scale: float, mask: Tensor | None = None, return_lse: bool = False
) -> tuple[Tensor, Tensor | None]:
    batch, tokens, heads, _ = q.shape
    k, v, k_mean, v_mean, live = (
        x.repeat_interleave(heads // x.shape[1], 1) for x in (keys.k, keys.v, keys.k_mean, keys.v_mean, keys.live)
    )
    queries = q.transpose(1, 2).float() * scale
    rounded = quantise(_rotate(queries), torch.int8).float() / k.shape[-1]
    step = max(_LOGITS_AT_ONCE // (batch * heads * k.shape[2]), 1)
    outs, lses = [], []
    for start in range(0, tokens, step):
        rows = slice(start, start + step)
        visible = live[:, :, None]
        if mask is not None:
            visible = visible & F.pad(mask[:, :, rows], (0, k.shape[2] - mask.shape[-1]))
        logits = (rounded[:, :, rows] @ k.mT).masked_fill(~visible, -math.inf)
        tiles = logits.softmax(-1).unflatten(-1, (-1, keys.variant.keys))
        p_scale = tiles.amax(-1, keepdim=True).clamp(min=SMALLEST_PEAK) / 2**LOG2_P_RANGE
        p = ((tiles / p_scale).to(keys.variant.value_dtype).float() * p_scale).flatten(-2)
        outs.append(torch.where(visible.any(-1, keepdim=True), p @ v + v_mean, 0))
        lses.append(logits.logsumexp(-1))
    lse = torch.cat(lses, 2) + (queries * k_mean).sum(-1) if return_lse else None
    return torch.cat(outs, 2).transpose(1, 2).to(q.dtype).contiguous(), lse
