"""Allocates for and launches the 8-bit attention kernels. Tensors are [batch, tokens, heads, width]."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from shared.kernels.int8_attention import dense, mask_bits, quantise, sparse
from shared.kernels.int8_attention.scheme import BLOCK, Variant, padded_width, rotation, spread
from shared.kernels.plain import EPSILON, FP8, LARGEST, Rows

_MEASURED_ROWS = 16
_PACKED_ROWS = 16
_MOST_PARTS = 64
_MIN_HOPPER_KEYS = 1024  # with fewer, the Gluon kernels' longer start does not pay


class Tiles(NamedTuple):
    """Quantised K and V, stored tile by tile."""

    k: Tensor
    k_scales: Tensor  # [batch, heads, tiles]
    v: Tensor
    offsets: Tensor | None  # for INT8 values: what each tile's product with P starts from


@dataclass(frozen=True)
class Keys:
    """K and V as `prepare` leaves them, ready for any number of query chunks."""

    tiles: Tiles
    stats: Tensor  # [batch * heads, 4, padded width]; see `quantise.summarise`
    lengths: Tensor | None
    count: int
    variant: Variant
    means: Tiles | None = None  # of each block


def _tiles(count: int, size: int) -> int:
    return -(-count // size)


def _heads_at_once(heads: int, tiles: int) -> int:
    """How many heads one quantising program takes: several, as long as enough programs remain to fill the card."""
    for count in (4, 3, 2):
        if heads % count == 0 and heads // count * tiles >= 1024:
            return count
    return 1


def _adjacent_channels(x: Tensor) -> Tensor:
    return x if x.stride(3) == 1 else x.contiguous()


def prepare(
    k: Tensor,
    v: Tensor,
    variant: Variant,
    lengths: Tensor | None = None,
    seen: Tensor | None = None,
    sums: Tensor | None = None,
) -> Keys:
    """Centres and quantises K and V.

    `lengths` is int32 [batch]. `seen` [batch, heads, tokens] marks the keys that some query attends to. Leaving the
    other keys out stops them from widening the scales.

    `sums`, fp32 [(K, V), batch, heads, tiles, width], receives the sum of each tile, which spares the caller reading K
    and V again.
    """
    k = _adjacent_channels(k)
    v = _adjacent_channels(v)
    batch, tokens, heads, width = k.shape
    seen = None if seen is None else seen.expand(batch, heads, tokens).contiguous().view(torch.uint8)
    padded = padded_width(width)
    span = _tiles(tokens, _MOST_PARTS * variant.keys) * variant.keys
    parts = k.new_empty(batch * heads, _tiles(tokens, span), 5, padded, dtype=torch.float32)
    quantise.measure[parts.shape[:2]](
        k, v, lengths, seen, parts, k.stride(), v.stride(), heads, tokens, span, width, padded, _MEASURED_ROWS
    )
    stats = parts.new_empty(batch * heads, 4, padded)
    quantise.summarise[(batch * heads,)](parts, stats, parts.shape[1], padded, _MOST_PARTS, variant.value_range)
    tiles, rounded_sums = _quantise_keys(k, v, stats, variant, lengths, seen, sums)
    # Rounding shifts each channel's mean a little, which over many keys would outweigh every other error.
    stats[:, 1].addcmul_(stats[:, 3], rounded_sums.sum(1), value=-1)
    return Keys(tiles, stats, lengths, tokens, variant)


def with_means(keys: Keys, k: Tensor, v: Tensor) -> Keys:
    """Adds a mean key and value for each block, to stand in wherever that block is not chosen."""
    k = _adjacent_channels(k)
    v = _adjacent_channels(v)
    return replace(keys, means=_quantise_keys(k, v, keys.stats, keys.variant, None, None, None)[0])


def attend(
    q: Tensor, keys: Keys, scale: float, mask: Tensor | None = None, return_lse: bool = False
) -> tuple[Tensor, Tensor | None]:
    """The output for a chunk of queries and, if asked, its log-sum-exp [batch, heads, queries].

    `mask` is boolean [batch, heads, queries, keys], with any strides. K and V may have fewer heads, or a batch of 1 if
    they have no lengths.
    """
    if mask is not None:
        keys = replace(keys, variant=keys.variant.masked)
    batch, tokens, heads, _ = q.shape
    out = q.new_empty(q.shape)
    lse = keys.stats.new_empty(batch, heads, tokens) if return_lse else None
    _attend(*_quantise_queries(q, keys, scale, lse), keys, out, None, mask, lse)
    return out, lse


def attend_raw(q: Tensor, keys: Keys, scale: float, gain: Tensor, rope: Tensor, dtype: torch.dtype) -> Rows:
    """For one sample: `Kernels.rms_rope`, attention and, for FP8, quantising, with no extra trip through memory.

    One FP8 scale serves every row: a mean of values cannot exceed the largest, and FP8 loses nothing by a loose scale.
    """
    out = q.new_empty(q.shape, dtype=FP8 if dtype == FP8 else q.dtype)
    bound = None
    if dtype == FP8:
        mean = keys.stats[:, 1]
        step = keys.stats[:, 2]
        bound = mean.abs().add_(step, alpha=keys.variant.value_range).amax().div_(LARGEST[FP8])
    _attend(*_quantise_queries(q, keys, scale, None, gain, rope), keys, out, bound, None, None)
    return Rows(out.flatten(2)[0], None if bound is None else bound.repeat(q.shape[1], 1))


def _attend(
    q: Tensor, q_scales: Tensor, keys: Keys, out: Tensor, bound: Tensor | None, mask: Tensor | None, lse: Tensor | None
) -> None:
    """Launches a dense kernel on quantised queries."""
    variant = keys.variant
    batch, tokens, heads, width = out.shape
    counts = heads, tokens, keys.count, *_sharing(out, keys)
    if mask is None and keys.lengths is None and _in_warpgroups(keys, width):
        from shared.kernels.int8_attention import hopper

        hopper.attention[(batch * heads * _tiles(tokens, variant.keys),)](
            hopper.source(q, variant.queries), q_scales, *hopper.sources(*keys.tiles[:3]), keys.stats, out, bound, lse,
            *counts, width, maxnreg=hopper.REGISTERS,
        )  # fmt: skip
        return
    bits = None if mask is None else _pack_mask(mask, keys)
    bits_layout = (0, 0, 0) if bits is None else (bits.stride(0), bits.stride(1), bits.shape[3])
    dense.attention[(len(q) // variant.queries,)](
        q, q_scales, *_sources(keys.tiles, variant), keys.stats, _spread(keys), keys.lengths, bits, out, bound, lse,
        *bits_layout, *counts, width, padded_width(width), variant.queries, variant.keys, variant.tma,
        num_warps=variant.warps, num_stages=variant.stages, maxnreg=variant.registers,
    )  # fmt: skip


def _pack_mask(mask: Tensor, keys: Keys) -> Tensor:
    """The mask and the keys' lengths as `mask_bits`. An axis that the mask only repeats is packed once."""
    batch, heads, rows = (size if stride else 1 for size, stride in zip(mask.shape[:3], mask.stride()[:3], strict=True))
    if keys.lengths is not None:
        batch = len(mask)
    tiles = _tiles(keys.count, keys.variant.keys)
    bits = mask.new_empty(batch, heads, tiles, rows, mask_bits.WORDS.value, dtype=torch.int32)
    mask_bits.pack[batch * heads * _tiles(rows, _PACKED_ROWS), tiles](
        mask.view(torch.uint8), keys.lengths, bits, *mask.stride(), heads, rows, keys.count,
        _PACKED_ROWS, keys.variant.keys,
    )  # fmt: skip
    return bits.expand(*mask.shape[:2], -1, -1, -1)


def attend_blocks(q: Tensor, keys: Keys, scale: float, chosen: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    """The sparse form, for keys prepared with a variant's `sparse` and as many heads as Q. Also counts the choices.

    `chosen` is boolean [batch, heads, query blocks, key blocks], or without the first two axes. `sizes` is int32, the
    number of real keys at the start of each block.
    """
    variant = keys.variant
    _, tokens, heads, width = q.shape
    blocks = len(sizes)
    rows = chosen.contiguous().view(-1, blocks).view(torch.uint8)
    lists = q.new_empty(len(rows), blocks + 2, dtype=torch.int16)
    left_out = None
    if keys.means and not _in_warpgroups(keys, width):
        left_out = rows.new_empty(len(rows), _tiles(blocks, BLOCK) * BLOCK, dtype=torch.float16)
    most = max(1 << (blocks - 1).bit_length(), 128)
    sparse.list_blocks[(len(rows),)](rows, sizes, lists, left_out, blocks, BLOCK, most)
    q_tiles, q_scales = _quantise_queries(q, keys, scale, None)
    out = q.new_empty(q.shape)
    count = lists[:, 1].sum()
    if _in_warpgroups(keys, width):
        from shared.kernels.int8_attention import hopper, hopper_sparse

        hopper_sparse.block_attention[(len(q_tiles) // BLOCK,)](
            hopper.source(q_tiles, BLOCK), q_scales, *hopper.sources(*keys.tiles[:3]), keys.stats, lists, sizes, rows,
            *(hopper.sources(*keys.means[:3]) if keys.means else (None, None, None)), out,
            heads, tokens, blocks, len(rows), width, maxnreg=hopper_sparse.REGISTERS,
        )  # fmt: skip
        return out, count
    sparse.block_attention[(len(q_tiles) // BLOCK,)](
        q_tiles, q_scales, *_sources(keys.tiles, variant), keys.stats, _spread(keys), lists, sizes, left_out,
        *(_sources(keys.means, variant) if keys.means else (None, None, None, None)), out,
        heads, tokens, blocks, len(rows), width, padded_width(width), BLOCK, variant.tma,
        num_warps=variant.warps, num_stages=variant.stages, maxnreg=variant.registers,
    )  # fmt: skip
    return out, count


def _quantise_keys(
    k: Tensor,
    v: Tensor,
    stats: Tensor,
    variant: Variant,
    lengths: Tensor | None,
    seen: Tensor | None,
    sums: Tensor | None,
) -> tuple[Tiles, Tensor]:
    """K and V in 8 bits, and the sums of each tile's rounded values."""
    batch, tokens, heads, width = k.shape
    padded = padded_width(width)
    tiles = _tiles(tokens, variant.keys)
    k_tiles = k.new_empty(batch * heads * tiles * variant.keys, padded, dtype=torch.int8)
    v_tiles = k.new_empty(batch * heads * tiles * padded, variant.keys, dtype=variant.value_dtype)
    k_scales = stats.new_empty(batch, heads, tiles)
    rounded_sums = stats.new_empty(batch * heads, tiles, padded)
    offsets = None if variant.fp8 else torch.empty_like(rounded_sums, dtype=torch.int32)
    shape = heads, tokens, width, padded, variant.keys
    warps = variant.keys // 16
    at_once = _heads_at_once(heads, tiles)
    k_sums, v_sums = (None, None) if sums is None else sums
    quantise.keys[batch * heads // at_once, tiles](
        k, lengths, seen, stats, rotation(padded, k.device), k_tiles, k_scales, k_sums, k.stride(), at_once, *shape,
        num_warps=warps, num_stages=1,
    )  # fmt: skip
    quantise.values[batch * heads, tiles](
        v, lengths, seen, stats, v_tiles, v_sums, rounded_sums, offsets, v.stride(), *shape, num_warps=warps
    )
    return Tiles(k_tiles, k_scales, v_tiles, offsets), rounded_sums


def _in_warpgroups(keys: Keys, width: int) -> bool:
    """Whether the Gluon kernels for Hopper take this call."""
    return keys.variant.warpgroups and width > 64 and keys.count >= _MIN_HOPPER_KEYS


def _sources(tiles: Tiles, variant: Variant) -> tuple[Tensor | TensorDescriptor | None, ...]:
    """The kernel's arguments for K and V: tensors, or TMA descriptors of them."""
    if not variant.tma:
        return tiles
    shape = [variant.keys, tiles.k.shape[1]]
    k = TensorDescriptor.from_tensor(tiles.k, shape)
    v = TensorDescriptor.from_tensor(tiles.v, shape[::-1])
    return k, tiles.k_scales, v, tiles.offsets


def _spread(keys: Keys) -> Tensor | None:
    return spread(keys.stats.device) if keys.variant.fp8 else None


def _quantise_queries(
    q: Tensor, keys: Keys, scale: float, lse: Tensor | None, gain: Tensor | None = None, rope: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Q in INT8, and each row's scale. With a `gain`, Q's RMS norm and RoPE are applied on the way."""
    q = _adjacent_channels(q)
    variant = keys.variant
    batch, tokens, heads, width = q.shape
    padded = padded_width(width)
    tiles = _tiles(tokens, variant.queries)
    q_tiles = q.new_empty(batch * heads * tiles * variant.queries, padded, dtype=torch.int8)
    q_scales = keys.stats.new_empty(len(q_tiles))
    squares = None if gain is None else torch.empty_like(q_scales).view(heads, -1)
    at_once = _heads_at_once(heads, tiles)
    quantise.queries[batch * heads // at_once, tiles](
        q, keys.stats, rotation(padded, q.device), q_tiles, q_scales, lse, gain, rope, squares, q.stride(), at_once,
        heads, tokens, *_sharing(q, keys), float(scale), width, padded, variant.queries,
        num_warps=variant.warps, num_stages=1,
    )  # fmt: skip
    if squares is not None:
        q_scales.view(heads, -1).mul_(squares.sum(0).div_(heads * width).add_(EPSILON).rsqrt_())
    return q_tiles, q_scales


def _sharing(q: Tensor, keys: Keys) -> tuple[int, int]:
    """How K and V are shared: the query heads for each of their heads, and their stride between samples, in heads."""
    batch, heads, _ = keys.tiles.k_scales.shape
    return q.shape[2] // heads, heads if batch > 1 else 0
