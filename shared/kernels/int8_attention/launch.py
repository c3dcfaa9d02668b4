"""Allocates for and launches the 8-bit attention kernels. Tensors are [batch, tokens, heads, width]."""

from dataclasses import dataclass

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from shared.kernels.int8_attention import kernel, quantise
from shared.kernels.int8_attention.scheme import Variant, padded_width, rotation

_MEASURED_ROWS = 16
_MOST_PARTS = 64


@dataclass(frozen=True)
class Keys:
    k: Tensor | TensorDescriptor
    k_scales: Tensor  # [batch, heads, tiles]
    v: Tensor | TensorDescriptor
    stats: Tensor
    lengths: Tensor | None
    count: int
    variant: Variant


def _tiles(count: int, size: int) -> int:
    return -(-count // size)


def _adjacent_channels(x: Tensor) -> Tensor:
    return x if x.stride(3) == 1 else x.contiguous()


def prepare(k: Tensor, v: Tensor, variant: Variant, lengths: Tensor | None = None, seen: Tensor | None = None) -> Keys:
    """`lengths` is int32 [batch]. `seen` [batch, heads, tokens] marks the keys that some query attends to.

    Leaving the other keys out stops them from widening the scales.
    """
    k, v = _adjacent_channels(k), _adjacent_channels(v)
    batch, tokens, heads, width = k.shape
    d, tiles = padded_width(width), _tiles(tokens, variant.keys)
    seen = None if seen is None else seen.expand(batch, heads, tokens).contiguous().view(torch.uint8)
    span = _tiles(tokens, _MOST_PARTS * variant.keys) * variant.keys
    part_count = _tiles(tokens, span)

    parts = k.new_empty(batch * heads, part_count, 5, d, dtype=torch.float32)
    quantise.measure[batch * heads, part_count](
        k, v, lengths, seen, parts, k.stride(), v.stride(), heads, tokens, span, width, d, _MEASURED_ROWS
    )
    stats = parts.new_empty(batch * heads, 4, d)
    quantise.summarise[(batch * heads,)](parts, stats, part_count, d, _MOST_PARTS)

    k_tiles = k.new_empty(batch * heads * tiles * variant.keys, d, dtype=torch.int8)
    k_scales = parts.new_empty(batch, heads, tiles)
    quantise.keys[batch * heads, tiles](
        k, lengths, seen, stats, rotation(d, k.device), k_tiles, k_scales, k.stride(), heads, tokens,
        width, d, variant.keys, num_warps=8,
    )  # fmt: skip
    v_tiles = k.new_empty(batch * heads * tiles * d, variant.keys, dtype=variant.value_dtype)
    v_sums = parts.new_empty(batch * heads, tiles, d)
    quantise.values[batch * heads, tiles](
        v, lengths, seen, stats, v_tiles, v_sums, v.stride(), heads, tokens, width, d, variant.keys, num_warps=8
    )
    # Rounding shifts each channel's mean a little, which over many keys would outweigh every other error.
    stats[:, 1].addcmul_(stats[:, 3], v_sums.sum(1), value=-1)
    if not variant.tma:
        return Keys(k_tiles, k_scales, v_tiles, stats, lengths, tokens, variant)
    k_source = TensorDescriptor.from_tensor(k_tiles, [variant.keys, d])
    v_source = TensorDescriptor.from_tensor(v_tiles, [d, variant.keys])
    return Keys(k_source, k_scales, v_source, stats, lengths, tokens, variant)


def attend(
    q: Tensor, keys: Keys, scale: float, mask: Tensor | None = None, return_lse: bool = False
) -> tuple[Tensor, Tensor | None]:
    """`mask` is boolean [batch, heads, queries, keys], with any strides. The LSE is [batch, heads, queries].

    K and V may have fewer heads, or a batch of 1 if they have no lengths.
    """
    q, variant = _adjacent_channels(q), keys.variant
    batch, tokens, heads, width = q.shape
    kv_batch, kv_heads, _ = keys.k_scales.shape
    d, tiles = padded_width(width), _tiles(tokens, variant.queries)
    group, kv_batch_stride = heads // kv_heads, kv_heads if kv_batch > 1 else 0

    q_tiles = q.new_empty(batch * heads * tiles * variant.queries, d, dtype=torch.int8)
    q_scales = keys.stats.new_empty(len(q_tiles))
    lse = keys.stats.new_empty(batch, heads, tokens) if return_lse else None
    quantise.queries[batch * heads, tiles](
        q, keys.stats, rotation(d, q.device), q_tiles, q_scales, lse, q.stride(), heads, tokens, group,
        kv_batch_stride, float(scale), width, d, variant.queries, num_warps=variant.warps,
    )  # fmt: skip
    out = q.new_empty(q.shape)
    kernel.attention[(batch * heads * tiles,)](
        q_tiles, q_scales, keys.k, keys.k_scales, keys.v, keys.stats, keys.lengths,
        None if mask is None else mask.view(torch.uint8), out, lse, None if mask is None else mask.stride(),
        heads, tokens, keys.count, group, kv_batch_stride, width, d, variant.queries, variant.keys, variant.tma,
        num_warps=variant.warps, num_stages=variant.stages, maxnreg=variant.registers,
    )  # fmt: skip
    return out, lse
