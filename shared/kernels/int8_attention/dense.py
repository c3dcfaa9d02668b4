"""The dense 8-bit attention kernel in Triton: a program takes one tile of queries through all tiles of keys."""

import triton
import triton.language as tl

from shared.kernels.cache_keys import settle_cache_keys
from shared.kernels.int8_attention import mask_bits, softmax
from shared.kernels.int8_attention.tile_steps import absorb_tile, begin, load_spread


@triton.jit(
    do_not_specialize=[
        "mask_batch_stride", "mask_head_stride", "mask_rows", "heads", "tokens", "key_count", "group", "kv_batch_stride"
    ]
)  # fmt: skip
def attention(
    Q, QScales, K, KScales, V, Offsets, Stats, Spread, Lengths, MaskBits, Out, Bound, Lse,
    mask_batch_stride, mask_head_stride, mask_rows, heads, tokens, key_count, group, kv_batch_stride,
    WIDTH: tl.constexpr, D: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr, TMA: tl.constexpr,
):  # fmt: skip
    """Attention for one head and one tile of queries, with an optional mask or key lengths."""
    # Programs of one head run together, so that its K and V stay in the L2 cache.
    query_tiles = tl.cdiv(tokens, QUERIES)
    batch_head = tl.program_id(0) // query_tiles
    batch = batch_head // heads
    head = batch_head % heads
    kv_head = batch * kv_batch_stride + head // group
    first = kv_head * tl.cdiv(key_count, KEYS)
    if Lengths is not None:
        key_count = tl.minimum(tl.load(Lengths + batch), key_count)
    q, q_scale, total, weight, level, row_peak = begin(Q, QScales, D, QUERIES)
    spread = None if Spread is None else load_spread(Spread, KEYS)

    tiles = tl.cdiv(key_count, KEYS)
    rows = tl.program_id(0) % query_tiles * QUERIES + tl.arange(0, QUERIES)
    if MaskBits is not None:
        # A mask with one row serves every query. Rows past the last query are never stored, so they may read any row.
        words = MaskBits + batch.to(tl.int64) * mask_batch_stride + head.to(tl.int64) * mask_head_stride
        words += tl.minimum(rows, mask_rows - 1) * mask_bits.WORDS
        for tile in tl.range(tiles, num_stages=1):
            total, weight, level, row_peak = absorb_tile(
                total, weight, level, row_peak, q, q_scale, spread, K, KScales, V, Offsets, first + tile,
                mask_bits.unpack(words, KEYS), None, D, KEYS, TMA,
            )  # fmt: skip
            words += mask_rows * mask_bits.WORDS
    elif Offsets is not None:
        # One loop for all INT8 tiles: a second one, for the last tile, would push this one's values out of registers.
        for tile in range(tiles):
            total, weight, level, row_peak = absorb_tile(
                total, weight, level, row_peak, q, q_scale, spread, K, KScales, V, Offsets, first + tile, None, None,
                D, KEYS, TMA, tl.maximum((tile + 1) * KEYS - key_count, 0),
            )  # fmt: skip
    else:
        unmasked = key_count // KEYS
        for tile in range(unmasked):
            total, weight, level, row_peak = absorb_tile(
                total, weight, level, row_peak, q, q_scale, spread, K, KScales, V, Offsets, first + tile, None, None,
                D, KEYS, TMA,
            )  # fmt: skip
        for tile in tl.range(unmasked, tiles, num_stages=1):
            visible = (tile * KEYS + tl.arange(0, KEYS))[None, :] < key_count
            total, weight, level, row_peak = absorb_tile(
                total, weight, level, row_peak, q, q_scale, spread, K, KScales, V, Offsets, first + tile, visible, None,
                D, KEYS, TMA,
            )  # fmt: skip

    channels = tl.arange(0, D)[None, :]
    softmax.store(total, weight, Stats + kv_head * 4 * D, Out, Bound, batch_head, rows, channels, heads, tokens, WIDTH)
    if Lse is not None:
        softmax.add_lse(Lse, weight, level, batch_head, rows, tokens, Spread is not None)


settle_cache_keys(globals())
