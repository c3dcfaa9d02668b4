"""The block-sparse 8-bit attention kernel in Triton, and the kernel that lists the chosen blocks for it."""

import triton
import triton.language as tl

from shared.kernels.cache_keys import settle_cache_keys
from shared.kernels.int8_attention import softmax
from shared.kernels.int8_attention.tile_steps import absorb_pair, absorb_tile, begin, load_spread


@triton.jit(do_not_specialize=["blocks"])
def list_blocks(Chosen, Sizes, Lists, LeftOut, blocks, BLOCK: tl.constexpr, MOST: tl.constexpr):
    """Turns a row of choices into: how many whole blocks, how many in all, then their numbers, whole ones first.

    `LeftOut`, padded to whole tiles, receives the share of a whole block that each leaves to its mean: 0 if chosen.
    """
    row = tl.program_id(0).to(tl.int64)
    block = tl.arange(0, MOST)
    chosen = tl.load(Chosen + row * blocks + block, block < blocks, 0) != 0
    sizes = tl.load(Sizes + block, block < blocks, 0)
    whole = chosen & (sizes == BLOCK)
    if LeftOut is not None:
        padded = tl.cdiv(blocks, BLOCK) * BLOCK
        tl.store(LeftOut + row * padded + block, tl.where(chosen, 0.0, sizes / BLOCK), block < padded)
    # Both running counts in one scan.
    counts = tl.cumsum(tl.where(whole, 1, tl.where(chosen, 1 << 16, 0)), 0)
    totals = tl.max(counts)
    out = Lists + row * (blocks + 2)
    tl.store(out, totals & 0xFFFF)
    tl.store(out + 1, (totals & 0xFFFF) + (totals >> 16))
    tl.store(out + 1 + tl.where(whole, counts & 0xFFFF, (totals & 0xFFFF) + (counts >> 16)), block, chosen)


@triton.jit(do_not_specialize=["heads", "tokens", "blocks", "choice_rows"])
def block_attention(
    Q, QScales, K, KScales, V, Offsets, Stats, Spread, Lists, Sizes, LeftOut, MeanK, MeanKScales, MeanV, MeanOffsets,
    Out, heads, tokens, blocks, choice_rows,
    WIDTH: tl.constexpr, D: tl.constexpr, BLOCK: tl.constexpr, TMA: tl.constexpr,
):  # fmt: skip
    """Each block of queries attends to its listed blocks of keys and, if there are means, to the others' means."""
    query_tiles = tl.cdiv(tokens, BLOCK)
    batch_head = tl.program_id(0) // query_tiles
    first = batch_head * blocks
    choice = (tl.program_id(0) % choice_rows).to(tl.int64)
    q, q_scale, total, weight, level, row_peak = begin(Q, QScales, D, BLOCK)
    spread = None if Spread is None else load_spread(Spread, BLOCK)

    # The main loop, over whole blocks, comes last, so that the other two hold no registers during it.
    columns = tl.arange(0, BLOCK)
    if MeanKScales is not None:
        tiles = tl.cdiv(blocks, BLOCK)
        for tile in range(tiles):
            fills = tl.load(LeftOut + (choice * tiles + tile) * BLOCK + columns).to(tl.float32)[None, :]
            total, weight, level, row_peak = absorb_tile(
                total, weight, level, row_peak, q, q_scale, spread, MeanK, MeanKScales, MeanV, MeanOffsets,
                batch_head * tiles + tile, fills > 0, fills, D, BLOCK, TMA,
            )  # fmt: skip
    listed = Lists + choice * (blocks + 2) + 2
    whole = tl.load(listed - 2).to(tl.int32)
    if Offsets is None:
        whole = whole // 2 * 2  # FP8 blocks go in pairs; two INT8 blocks would not fit in the registers
    for place in range(whole, tl.load(listed - 1).to(tl.int32)):
        block = tl.load(listed + place)
        total, weight, level, row_peak = absorb_tile(
            total, weight, level, row_peak, q, q_scale, spread, K, KScales, V, Offsets, first + block,
            columns[None, :] < tl.load(Sizes + block), None, D, BLOCK, TMA,
        )  # fmt: skip
    if Offsets is None:
        for place in range(0, whole, 2):
            one = first + tl.load(listed + place)
            two = first + tl.load(listed + place + 1)
            total, weight, level, row_peak = absorb_pair(
                total, weight, level, row_peak, q, q_scale, spread, K, KScales, V, one, two, D, BLOCK, TMA
            )
    else:
        for place in range(whole):
            total, weight, level, row_peak = absorb_tile(
                total, weight, level, row_peak, q, q_scale, spread, K, KScales, V, Offsets,
                first + tl.load(listed + place), None, None, D, BLOCK, TMA,
            )  # fmt: skip

    rows = tl.program_id(0) % query_tiles * BLOCK + tl.arange(0, BLOCK)
    stats = Stats + batch_head * 4 * D
    channels = tl.arange(0, D)[None, :]
    softmax.store(total, weight, stats, Out, None, batch_head, rows, channels, heads, tokens, WIDTH)


settle_cache_keys(globals())
