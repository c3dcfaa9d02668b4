"""8-bit attention in plain PyTorch, rounding its operands where the kernels round them."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from shared.kernels.int8_attention.scheme import (
    BLOCK,
    CODES_PER_OCTAVE,
    LOG2_FP8_PEAK,
    LOG2_INT8_PEAK,
    PEAK_CODE,
    Variant,
    padded_width,
    rotation,
)
from shared.kernels.plain import FP8, SMALLEST_PEAK, Kernels, Rows, quantise

_LOGITS_AT_ONCE = 2**24
_BLOCKS_AT_ONCE = 8


@dataclass(frozen=True)
class Keys:
    """Rounded K and V as fp32, [batch, heads, padded tokens, width]."""

    k: Tensor
    v: Tensor
    k_mean: Tensor
    v_mean: Tensor
    live: Tensor  # which keys count: not padding, within the length, and seen by some query
    variant: Variant
    v_scale: Tensor
    means: tuple[Tensor, Tensor] | None = None  # of each block, rounded likewise
    log_counts: Tensor | None = None  # how many keys each stands for


def _rotate_and_round(x: Tensor, rows: int) -> Tensor:
    """Rotates in FP16 and rounds to INT8, with one scale for every `rows` tokens. The result is fp32."""
    tiles = x.unflatten(2, (-1, rows))
    peaks = tiles.abs().amax((3, 4), keepdim=True).clamp(min=SMALLEST_PEAK)
    matrix = rotation(padded_width(x.shape[-1]), x.device)[: x.shape[-1]].float()
    rotated = (tiles * (1 / peaks)).half().float() @ matrix
    return (quantise(rotated.flatten(3), torch.int8).float().view(rotated.shape) * peaks).flatten(2, 3)


def _softmax(logits: Tensor, variant: Variant) -> tuple[Tensor, Tensor]:
    """The probabilities as rounded within each tile, and the LSE."""
    tiles = logits.softmax(-1).unflatten(-1, (-1, variant.keys))
    peaks = tiles.amax(-1, keepdim=True).clamp(min=SMALLEST_PEAK)
    if not variant.fp8:
        step = peaks / 2**LOG2_INT8_PEAK
        return ((tiles / step).round_() * step).flatten(-2), logits.logsumexp(-1)
    codes = (tiles / peaks).log2_().mul_(CODES_PER_OCTAVE).add_(PEAK_CODE).round_().clamp_(min=0)
    p = (codes.byte().view(FP8).float() * (peaks / 2**LOG2_FP8_PEAK)).flatten(-2)
    weight = p.sum(-1, keepdim=True).nan_to_num_(1)
    return p / weight, logits.logsumexp(-1) + weight[..., 0].log()


def _round_values(v: Tensor, scale: Tensor, variant: Variant) -> Tensor:
    """V rounded to its 8-bit type, and back in fp32."""
    scaled = (v / scale).clamp_(-variant.value_range, variant.value_range)
    return (scaled.to(FP8).float() if variant.fp8 else scaled.round_()) * scale


def prepare(
    k: Tensor,
    v: Tensor,
    variant: Variant,
    lengths: Tensor | None = None,
    seen: Tensor | None = None,
    sums: Tensor | None = None,
) -> Keys:
    """The twin of `launch.prepare`."""
    batch, tokens, heads, _ = k.shape
    live = torch.ones(batch, heads, tokens, dtype=torch.bool, device=k.device)
    if lengths is not None:
        live &= torch.arange(tokens, device=k.device) < lengths[:, None, None]
    if seen is not None:
        live &= seen
    padding = -tokens % variant.keys
    count = live.sum(2).clamp(min=1)[..., None, None]

    k, v = (torch.where(live[..., None], x.transpose(1, 2).float(), 0) for x in (k, v))
    if sums is not None:
        torch.sum(F.pad(torch.stack((k, v)), (0, 0, 0, padding)).unflatten(3, (-1, variant.keys)), 4, out=sums)

    def centre(x: Tensor) -> tuple[Tensor, Tensor]:
        mean = x.sum(2, keepdim=True) / count
        return F.pad(torch.where(live[..., None], x - mean, 0), (0, 0, 0, padding)), mean

    k, k_mean = centre(k)
    v, v_mean = centre(v)
    k = _rotate_and_round(k, variant.keys)
    v_scale = v.abs().amax(2, keepdim=True).clamp(min=SMALLEST_PEAK) / variant.value_range
    v = _round_values(v, v_scale, variant)
    return Keys(k, v, k_mean, v_mean - v.sum(2, keepdim=True) / count, F.pad(live, (0, padding)), variant, v_scale)


def with_means(keys: Keys, k: Tensor, v: Tensor) -> Keys:
    """The twin of `launch.with_means`."""
    k, v = (
        F.pad(x.transpose(1, 2).float() - mean, (0, 0, 0, -x.shape[1] % BLOCK))
        for x, mean in ((k, keys.k_mean), (v, keys.v_mean))
    )
    v = _round_values(v, keys.v_scale, keys.variant)
    return replace(keys, means=(_rotate_and_round(k, keys.variant.keys), v))


def attend(
    q: Tensor, keys: Keys, scale: float, mask: Tensor | None = None, return_lse: bool = False
) -> tuple[Tensor, Tensor | None]:
    """The twin of `launch.attend`."""
    batch, tokens, heads, _ = q.shape
    k, v, k_mean, v_mean, live = (
        x.repeat_interleave(heads // x.shape[1], 1) for x in (keys.k, keys.v, keys.k_mean, keys.v_mean, keys.live)
    )
    queries = q.transpose(1, 2).float() * scale
    rounded = _rotate_and_round(queries, 1) / k.shape[-1]
    step = max(_LOGITS_AT_ONCE // (batch * heads * k.shape[2]), 1)
    outs = []
    lses = []
    for start in range(0, tokens, step):
        rows = slice(start, start + step)
        visible = live[:, :, None]
        if mask is not None:
            visible = visible & F.pad(mask[:, :, rows], (0, k.shape[2] - mask.shape[-1]))
        logits = (rounded[:, :, rows] @ k.mT).masked_fill(~visible, -math.inf)
        if keys.log_counts is not None:
            logits += keys.log_counts
        p, part = _softmax(logits, keys.variant)
        outs.append(torch.where(visible.any(-1, keepdim=True), p @ v + v_mean, 0))
        lses.append(part)
    lse = torch.cat(lses, 2) + (queries * k_mean).sum(-1) if return_lse else None
    return torch.cat(outs, 2).transpose(1, 2).to(q.dtype).contiguous(), lse


def attend_raw(q: Tensor, keys: Keys, scale: float, gain: Tensor, rope: Tensor, dtype: torch.dtype) -> Rows:
    """The twin of `launch.attend_raw`."""
    normed = Kernels().rms_rope(q.flatten(2)[0].clone(), gain, rope).view(q.shape)
    return quantise(attend(normed, keys, scale)[0].flatten(2)[0], FP8 if dtype == FP8 else q.dtype)


def attend_blocks(q: Tensor, keys: Keys, scale: float, chosen: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    """The twin of `launch.attend_blocks`: dense attention under a mask, with the means as further keys."""
    real = (torch.arange(BLOCK, device=q.device) < sizes[:, None]).flatten()
    if keys.means:
        k, v = keys.means
        extra = keys.means[0].shape[2]
        keys = replace(
            keys,
            k=torch.cat((keys.k, k), 2),
            v=torch.cat((keys.v, v), 2),
            live=F.pad(keys.live, (0, extra), value=True),
            log_counts=F.pad(sizes.log(), (len(real), extra - len(sizes))),
        )
    outs = []
    choices = chosen.expand(len(q), q.shape[2], -1, -1).split(_BLOCKS_AT_ONCE, 2)
    for queries, blocks in zip(q.split(_BLOCKS_AT_ONCE * BLOCK, 1), choices, strict=True):
        mask = blocks.repeat_interleave(BLOCK, 3) & real
        if keys.means:
            mask = torch.cat((mask, ~blocks), 3)
        outs.append(attend(queries, keys, scale, mask.repeat_interleave(BLOCK, 2)[:, :, : queries.shape[1]])[0])
    return torch.cat(outs, 1), chosen.sum()
