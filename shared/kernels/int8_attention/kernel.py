"""The attention loop over quantised operands, dense or over listed blocks of keys.

`spread` is `scheme.spread` if the probabilities are coded, and otherwise None.
"""

import math

import triton
import triton.language as tl

from shared.kernels.int8_attention import scheme, softmax
from shared.kernels.int8_attention.softmax import CODES_PER_OCTAVE, NOTHING

LOG2_BLOCK = tl.constexpr(math.log2(scheme.BLOCK))
SUM_COLUMNS = tl.constexpr(scheme.SUM_COLUMNS)


@triton.jit
def _load_tile(Source, tile, ROWS: tl.constexpr, COLUMNS: tl.constexpr, TMA: tl.constexpr):
    if TMA:
        values = Source.load([tile * ROWS, 0])
    else:
        offsets = tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        values = tl.load(Source + tile.to(tl.int64) * (ROWS * COLUMNS) + offsets)
    return values


@triton.jit
def _score(q, q_scale, K, KScales, tile, visible, D: tl.constexpr, KEYS: tl.constexpr, TMA: tl.constexpr):
    """A tile's integer logits, and for each row the largest, the base-2 logit per step, and the peak."""
    step = q_scale * tl.load(KScales + tile)
    logits = tl.dot(q, _load_tile(K, tile, KEYS, D, TMA).T, out_dtype=tl.int32)
    if visible is not None:
        logits = tl.where(visible, logits, -(2**30))
    largest = tl.max(logits, 1).to(tl.float32)
    peak = largest * step
    if visible is not None:
        peak = tl.where(largest > -(2**30), peak, NOTHING)
    return logits, largest, step, peak


@triton.jit
def _probabilities(logits, largest, step, peak, level, visible, sizes, spread, dtype: tl.constexpr):
    """As a matrix operand, and a matrix whose rows have the same sums."""
    x = softmax.exponents(logits, largest, step, peak, level, spread is not None)
    if sizes is not None:
        x += (tl.log2(tl.maximum(sizes, 1).to(tl.float32)) - LOG2_BLOCK) * (1 if spread is None else CODES_PER_OCTAVE)
    if visible is not None:
        x = tl.where(visible, x, -float("inf"))
    if spread is None:
        shares = tl.exp2(x)
        p = (shares if dtype == tl.float16 else softmax.in_stored_order(shares)).to(dtype)
    else:
        p = softmax.decode(softmax.in_stored_order(x))
        shares = tl.dot(p, spread)
    return p, shares


@triton.jit
def _absorb_tile(
    total, weight, level, row_peak, q, q_scale, spread, K, KScales, V, tile, visible, sizes,
    D: tl.constexpr, KEYS: tl.constexpr, TMA: tl.constexpr,
):  # fmt: skip
    """With `sizes`, each key stands for that many, up to a block's worth."""
    logits, largest, step, peak = _score(q, q_scale, K, KScales, tile, visible, D, KEYS, TMA)
    if sizes is not None:
        peak += LOG2_BLOCK
    level, row_peak, carry = softmax.advance(level, row_peak, peak)
    v = _load_tile(V, tile, D, KEYS, TMA)
    p, shares = _probabilities(logits, largest, step, peak, level, visible, sizes, spread, v.dtype)
    weight = weight * carry + tl.sum(shares, 1)
    # The FP8 unit accumulates in about 13 bits, so each tile starts from zero and joins the total in fp32.
    return tl.fma(total, carry[:, None], tl.dot(p, v.T)), weight, level, row_peak


@triton.jit
def _absorb_pair(
    total, weight, level, row_peak, q, q_scale, spread, K, KScales, V, one, two,
    D: tl.constexpr, KEYS: tl.constexpr, TMA: tl.constexpr,
):  # fmt: skip
    """Two whole tiles for one update of the total, which is most of a small tile's cost."""
    logits_1, largest_1, step_1, peak_1 = _score(q, q_scale, K, KScales, one, None, D, KEYS, TMA)
    logits_2, largest_2, step_2, peak_2 = _score(q, q_scale, K, KScales, two, None, D, KEYS, TMA)
    level, row_peak, carry = softmax.advance(level, row_peak, softmax.higher(peak_1, peak_2))
    v_1, v_2 = _load_tile(V, one, D, KEYS, TMA), _load_tile(V, two, D, KEYS, TMA)
    p_1, shares_1 = _probabilities(logits_1, largest_1, step_1, peak_1, level, None, None, spread, v_1.dtype)
    p_2, shares_2 = _probabilities(logits_2, largest_2, step_2, peak_2, level, None, None, spread, v_2.dtype)
    weight = weight * carry + tl.sum(shares_1 + shares_2, 1)
    partial = tl.dot(p_2, v_2.T, tl.dot(p_1, v_1.T))
    return tl.fma(total, carry[:, None], partial), weight, level, row_peak


@triton.jit
def _begin(Q, QScales, D: tl.constexpr, QUERIES: tl.constexpr):
    q = _load_tile(Q, tl.program_id(0), QUERIES, D, False)
    q_scale = tl.load(QScales + tl.program_id(0).to(tl.int64) * QUERIES + tl.arange(0, QUERIES))
    nothing = tl.full((QUERIES,), NOTHING, tl.float32)
    return q, q_scale, tl.zeros((QUERIES, D), tl.float32), tl.zeros((QUERIES,), tl.float32), nothing, nothing


@triton.jit
def _load_spread(Spread, KEYS: tl.constexpr):
    """Loaded, because the compiler would write a constant to shared memory again for every tile."""
    return tl.load(Spread + tl.arange(0, SUM_COLUMNS)[None, :] * KEYS + tl.arange(0, KEYS)[:, None])


@triton.jit(do_not_specialize=["heads", "tokens", "key_count", "group", "kv_batch_stride"])
def attention(
    Q, QScales, K, KScales, V, Stats, Spread, Lengths, Mask, Out, Bound, Lse,
    mask_strides, heads, tokens, key_count, group, kv_batch_stride,
    WIDTH: tl.constexpr, D: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr, TMA: tl.constexpr,
):  # fmt: skip
    # Programs of one head run together, so that its K and V stay in the L2 cache.
    query_tiles = tl.cdiv(tokens, QUERIES)
    batch_head = tl.program_id(0) // query_tiles
    batch, head = batch_head // heads, batch_head % heads
    kv_head = batch * kv_batch_stride + head // group
    first = kv_head * tl.cdiv(key_count, KEYS)
    if Lengths is not None:
        key_count = tl.minimum(tl.load(Lengths + batch), key_count)
    q, q_scale, total, weight, level, row_peak = _begin(Q, QScales, D, QUERIES)
    spread = None if Spread is None else _load_spread(Spread, KEYS)

    whole_tiles = key_count // KEYS if Mask is None else 0
    for tile in range(whole_tiles):
        total, weight, level, row_peak = _absorb_tile(
            total, weight, level, row_peak, q, q_scale, spread, K, KScales, V, first + tile, None, None, D, KEYS, TMA
        )
    rows = tl.program_id(0) % query_tiles * QUERIES + tl.arange(0, QUERIES)
    for tile in tl.range(whole_tiles, tl.cdiv(key_count, KEYS), num_stages=1):
        columns = (tile * KEYS + tl.arange(0, KEYS))[None, :]
        visible = columns < key_count
        if Mask is not None:
            mask = Mask + batch.to(tl.int64) * mask_strides[0] + head.to(tl.int64) * mask_strides[1]
            mask += rows.to(tl.int64)[:, None] * mask_strides[2] + columns.to(tl.int64) * mask_strides[3]
            visible = tl.load(mask, visible & (rows < tokens)[:, None], 0) != 0
        total, weight, level, row_peak = _absorb_tile(
            total, weight, level, row_peak, q, q_scale, spread, K, KScales, V, first + tile, visible, None, D, KEYS, TMA
        )

    channels = tl.arange(0, D)[None, :]
    softmax.store(total, weight, Stats + kv_head * 4 * D, Out, Bound, batch_head, rows, channels, heads, tokens, WIDTH)
    if Lse is not None:
        softmax.add_lse(Lse, weight, level, batch_head, rows, tokens)


@triton.jit(do_not_specialize=["blocks"])
def list_blocks(Chosen, Sizes, Lists, blocks, BLOCK: tl.constexpr, MOST: tl.constexpr):
    """Turns a row of choices into: how many whole blocks, how many in all, then their numbers, whole ones first."""
    row, block = tl.program_id(0).to(tl.int64), tl.arange(0, MOST)
    chosen = tl.load(Chosen + row * blocks + block, block < blocks, 0) != 0
    whole = chosen & (tl.load(Sizes + block, block < blocks, 0) == BLOCK)
    # Both running counts in one scan.
    counts = tl.cumsum(tl.where(whole, 1, tl.where(chosen, 1 << 16, 0)), 0)
    totals = tl.max(counts)
    out = Lists + row * (blocks + 2)
    tl.store(out, totals & 0xFFFF)
    tl.store(out + 1, (totals & 0xFFFF) + (totals >> 16))
    tl.store(out + 1 + tl.where(whole, counts & 0xFFFF, (totals & 0xFFFF) + (counts >> 16)), block, chosen)


@triton.jit(do_not_specialize=["heads", "tokens", "blocks", "choice_rows"])
def block_attention(
    Q, QScales, K, KScales, V, Stats, Spread, Lists, Sizes, Chosen, MeanK, MeanKScales, MeanV, Out,
    heads, tokens, blocks, choice_rows,
    WIDTH: tl.constexpr, D: tl.constexpr, BLOCK: tl.constexpr, TMA: tl.constexpr,
):  # fmt: skip
    """Each block of queries attends to its listed blocks of keys and, if there are means, to the others' means."""
    query_tiles = tl.cdiv(tokens, BLOCK)
    batch_head = tl.program_id(0) // query_tiles
    first, choice = batch_head * blocks, (tl.program_id(0) % choice_rows).to(tl.int64)
    q, q_scale, total, weight, level, row_peak = _begin(Q, QScales, D, BLOCK)
    spread = None if Spread is None else _load_spread(Spread, BLOCK)

    listed = Lists + choice * (blocks + 2) + 2
    paired = tl.load(listed - 2).to(tl.int32) // 2 * 2
    for place in range(0, paired, 2):
        one, two = first + tl.load(listed + place), first + tl.load(listed + place + 1)
        total, weight, level, row_peak = _absorb_pair(
            total, weight, level, row_peak, q, q_scale, spread, K, KScales, V, one, two, D, BLOCK, TMA
        )
    columns = tl.arange(0, BLOCK)[None, :]
    for place in range(paired, tl.load(listed - 1).to(tl.int32)):
        block = tl.load(listed + place)
        visible = columns < tl.load(Sizes + block)
        total, weight, level, row_peak = _absorb_tile(
            total, weight, level, row_peak, q, q_scale, spread, K, KScales, V, first + block, visible, None,
            D, BLOCK, TMA,
        )  # fmt: skip
    if MeanKScales is not None:
        tiles = tl.cdiv(blocks, BLOCK)
        for tile in range(tiles):
            numbers = tile * BLOCK + columns
            visible = tl.load(Chosen + choice * blocks + numbers, numbers < blocks, 1) == 0
            total, weight, level, row_peak = _absorb_tile(
                total, weight, level, row_peak, q, q_scale, spread, MeanK, MeanKScales, MeanV,
                batch_head * tiles + tile, visible, tl.load(Sizes + numbers, numbers < blocks, 0), D, BLOCK, TMA,
            )  # fmt: skip

    rows = tl.program_id(0) % query_tiles * BLOCK + tl.arange(0, BLOCK)
    stats, channels = Stats + batch_head * 4 * D, tl.arange(0, D)[None, :]
    softmax.store(total, weight, stats, Out, None, batch_head, rows, channels, heads, tokens, WIDTH)
