"""The attention loop over quantised operands, dense or over listed blocks of keys.

The softmax's running state is (total, weight, level, row peak), with total and weight in units of 2^level. The level
follows each tile's own peak, not the row's, so that FP8 keeps the many small probabilities far below a dominant key.
"""

import math

import triton
import triton.language as tl

from shared.kernels.int8_attention import scheme

LOG2_E = tl.constexpr(scheme.LOG2_E)
LOG2_P_RANGE = tl.constexpr(scheme.LOG2_P_RANGE)
LOG2_BLOCK = tl.constexpr(math.log2(scheme.BLOCK))
NOTHING = tl.constexpr(-1e38)  # the peak of no logits; finite, so that differences of it are not NaN
# A tile this many binary orders below the row's peak cannot matter, and the bound keeps the sums within fp32.
DEEPEST_TILE = tl.constexpr(40.0)
# Beyond this logit per INT8 step, rounding has long decided the softmax, and fp32 could overflow the exponential.
STEEPEST_STEP = tl.constexpr(0.5)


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
def _probabilities(logits, largest, step, peak, level):
    step = tl.minimum(step, STEEPEST_STEP)
    # Not simply the difference: fused with the peak's product, that leaves the rounding error of a huge peak.
    shift = tl.where(peak == level, 0.0, peak - level) + (LOG2_P_RANGE - largest * step)
    return tl.exp2(tl.fma(logits.to(tl.float32), step[:, None], shift[:, None]))


@triton.jit
def _operand(p, dtype: tl.constexpr):
    """In FP8, the columns take the order in which V's keys are stored."""
    if dtype != tl.float16:
        p = p.reshape(p.shape[0], p.shape[1] // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(p.shape)
    return p.to(dtype)


@triton.jit
def _absorb_tile(
    total, weight, level, row_peak, q, q_scale, K, KScales, V, tile, visible, sizes,
    D: tl.constexpr, KEYS: tl.constexpr, TMA: tl.constexpr,
):  # fmt: skip
    """With `sizes`, each key stands for that many, up to a tile's worth."""
    logits, largest, step, peak = _score(q, q_scale, K, KScales, tile, visible, D, KEYS, TMA)
    if sizes is not None:
        peak += LOG2_BLOCK
    row_peak = tl.maximum(row_peak, peak)
    new_level = tl.maximum(peak, row_peak - DEEPEST_TILE)
    p = _probabilities(logits, largest, step, peak, new_level)
    if sizes is not None:
        p *= sizes.to(tl.float32) / KEYS
    if visible is not None:
        p = tl.where(visible, p, 0.0)
    carry = tl.exp2(level - new_level)
    weight = weight * carry + tl.sum(p, 1)
    v = _load_tile(V, tile, D, KEYS, TMA)
    # The FP8 unit accumulates in about 13 bits, so each tile starts from zero and joins the total in fp32.
    return tl.fma(total, carry[:, None], tl.dot(_operand(p, v.dtype), v.T)), weight, new_level, row_peak


@triton.jit
def _absorb_pair(
    total, weight, level, row_peak, q, q_scale, K, KScales, V, one, two,
    D: tl.constexpr, KEYS: tl.constexpr, TMA: tl.constexpr,
):  # fmt: skip
    """Two whole tiles for one update of the total, which is most of a small tile's cost."""
    logits_1, largest_1, step_1, peak_1 = _score(q, q_scale, K, KScales, one, None, D, KEYS, TMA)
    logits_2, largest_2, step_2, peak_2 = _score(q, q_scale, K, KScales, two, None, D, KEYS, TMA)
    peak = tl.maximum(peak_1, peak_2)
    row_peak = tl.maximum(row_peak, peak)
    new_level = tl.maximum(peak, row_peak - DEEPEST_TILE)
    carry = tl.exp2(level - new_level)
    p_1 = _probabilities(logits_1, largest_1, step_1, peak_1, new_level)
    p_2 = _probabilities(logits_2, largest_2, step_2, peak_2, new_level)
    weight = weight * carry + tl.sum(p_1 + p_2, 1)
    v_1, v_2 = _load_tile(V, one, D, KEYS, TMA), _load_tile(V, two, D, KEYS, TMA)
    p_1, p_2 = _operand(p_1, v_1.dtype), _operand(p_2, v_2.dtype)
    partial = tl.dot(p_2, v_2.T, tl.dot(p_1, v_1.T))
    return tl.fma(total, carry[:, None], partial), weight, new_level, row_peak


@triton.jit
def _begin(Q, QScales, D: tl.constexpr, QUERIES: tl.constexpr):
    q = _load_tile(Q, tl.program_id(0), QUERIES, D, False)
    q_scale = tl.load(QScales + tl.program_id(0).to(tl.int64) * QUERIES + tl.arange(0, QUERIES))
    nothing = tl.full((QUERIES,), NOTHING, tl.float32)
    return q, q_scale, tl.zeros((QUERIES, D), tl.float32), tl.zeros((QUERIES,), tl.float32), nothing, nothing


@triton.jit
def _finish(total, weight, stats, Out, batch_head, rows, heads, tokens, WIDTH: tl.constexpr, D: tl.constexpr):
    channels = tl.arange(0, D)[None, :]
    out = total * (1.0 / weight)[:, None] * tl.load(stats + 2 * D + channels) + tl.load(stats + D + channels)
    out = tl.where(weight[:, None] == 0, 0.0, out).to(Out.dtype.element_ty)
    out_rows = ((batch_head // heads).to(tl.int64) * tokens + rows) * heads + batch_head % heads
    tl.store(Out + out_rows[:, None] * WIDTH + channels, out, (rows < tokens)[:, None] & (channels < WIDTH))


@triton.jit(do_not_specialize=["heads", "tokens", "key_count", "group", "kv_batch_stride"])
def attention(
    Q, QScales, K, KScales, V, Stats, Lengths, Mask, Out, Lse,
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

    whole_tiles = key_count // KEYS if Mask is None else 0
    for tile in range(whole_tiles):
        total, weight, level, row_peak = _absorb_tile(
            total, weight, level, row_peak, q, q_scale, K, KScales, V, first + tile, None, None, D, KEYS, TMA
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
            total, weight, level, row_peak, q, q_scale, K, KScales, V, first + tile, visible, None, D, KEYS, TMA
        )

    _finish(total, weight, Stats + kv_head * 4 * D, Out, batch_head, rows, heads, tokens, WIDTH, D)
    if Lse is not None:
        lse = Lse + batch_head.to(tl.int64) * tokens + rows
        tl.store(lse, tl.load(lse, rows < tokens) + (level - LOG2_P_RANGE + tl.log2(weight)) / LOG2_E, rows < tokens)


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
    Q, QScales, K, KScales, V, Stats, Lists, Sizes, Chosen, MeanK, MeanKScales, MeanV, Out,
    heads, tokens, blocks, choice_rows,
    WIDTH: tl.constexpr, D: tl.constexpr, BLOCK: tl.constexpr, TMA: tl.constexpr,
):  # fmt: skip
    """Each block of queries attends to its listed blocks of keys and, if there are means, to the others' means."""
    query_tiles = tl.cdiv(tokens, BLOCK)
    batch_head = tl.program_id(0) // query_tiles
    first, choice = batch_head * blocks, (tl.program_id(0) % choice_rows).to(tl.int64)
    q, q_scale, total, weight, level, row_peak = _begin(Q, QScales, D, BLOCK)

    listed = Lists + choice * (blocks + 2) + 2
    paired = tl.load(listed - 2).to(tl.int32) // 2 * 2
    for place in range(0, paired, 2):
        one, two = first + tl.load(listed + place), first + tl.load(listed + place + 1)
        total, weight, level, row_peak = _absorb_pair(
            total, weight, level, row_peak, q, q_scale, K, KScales, V, one, two, D, BLOCK, TMA
        )
    columns = tl.arange(0, BLOCK)[None, :]
    for place in range(paired, tl.load(listed - 1).to(tl.int32)):
        block = tl.load(listed + place)
        visible = columns < tl.load(Sizes + block)
        total, weight, level, row_peak = _absorb_tile(
            total, weight, level, row_peak, q, q_scale, K, KScales, V, first + block, visible, None, D, BLOCK, TMA
        )
    if MeanKScales is not None:
        tiles = tl.cdiv(blocks, BLOCK)
        for tile in range(tiles):
            numbers = tile * BLOCK + columns
            visible = tl.load(Chosen + choice * blocks + numbers, numbers < blocks, 1) == 0
            total, weight, level, row_peak = _absorb_tile(
                total, weight, level, row_peak, q, q_scale, MeanK, MeanKScales, MeanV, batch_head * tiles + tile,
                visible, tl.load(Sizes + numbers, numbers < blocks, 0), D, BLOCK, TMA,
            )  # fmt: skip

    rows = tl.program_id(0) % query_tiles * BLOCK + tl.arange(0, BLOCK)
    _finish(total, weight, Stats + batch_head * 4 * D, Out, batch_head, rows, heads, tokens, WIDTH, D)
