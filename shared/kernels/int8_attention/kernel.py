"""The attention loop over quantised operands."""

import triton
import triton.language as tl

from shared.kernels.int8_attention import scheme

LOG2_E = tl.constexpr(scheme.LOG2_E)
LOG2_P_RANGE = tl.constexpr(scheme.LOG2_P_RANGE)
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
def _absorb_tile(
    total, weight, level, row_peak, q, q_scale, K, V, KScales, tile, visible,
    D: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr, TMA: tl.constexpr,
):  # fmt: skip
    """One step of the online softmax. `total` and `weight` are in units of 2^level.

    The level follows each tile's own peak, not the running one, so that FP8 keeps the many small probabilities
    that lie far below one dominant key.
    """
    step = q_scale * tl.load(KScales + tile)
    logits = tl.dot(q, _load_tile(K, tile, KEYS, D, TMA).T, out_dtype=tl.int32)
    if visible is not None:
        logits = tl.where(visible, logits, -(2**30))
    largest = tl.max(logits, 1).to(tl.float32)
    peak = largest * step
    if visible is not None:
        peak = tl.where(largest > -(2**30), peak, NOTHING)
    row_peak = tl.maximum(row_peak, peak)
    new_level = tl.maximum(peak, row_peak - DEEPEST_TILE)
    step = tl.minimum(step, STEEPEST_STEP)
    # Not simply the difference: fused with the product above, that leaves the rounding error of a huge peak.
    shift = tl.where(peak == new_level, 0.0, peak - new_level) + (LOG2_P_RANGE - largest * step)
    p = tl.exp2(tl.fma(logits.to(tl.float32), step[:, None], shift[:, None]))
    if visible is not None:
        p = tl.where(visible, p, 0.0)
    carry = tl.exp2(level - new_level)
    weight = weight * carry + tl.sum(p, 1)
    v = _load_tile(V, tile, D, KEYS, TMA)
    if v.dtype != tl.float16:
        p = p.reshape(QUERIES, KEYS // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(QUERIES, KEYS)
    # The FP8 unit accumulates in about 13 bits, so each tile starts from zero and joins the total in fp32.
    return tl.fma(total, carry[:, None], tl.dot(p.to(v.dtype), v.T)), weight, new_level, row_peak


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
    first_row = tl.program_id(0) % query_tiles * QUERIES
    first_tile = kv_head * tl.cdiv(key_count, KEYS)
    if Lengths is not None:
        key_count = tl.minimum(tl.load(Lengths + batch), key_count)

    q = _load_tile(Q, tl.program_id(0), QUERIES, D, False)
    q_scale = tl.load(QScales + tl.program_id(0).to(tl.int64) * QUERIES + tl.arange(0, QUERIES))
    total, weight = tl.zeros((QUERIES, D), tl.float32), tl.zeros((QUERIES,), tl.float32)
    level, row_peak = tl.full((QUERIES,), NOTHING, tl.float32), tl.full((QUERIES,), NOTHING, tl.float32)

    whole_tiles = key_count // KEYS if Mask is None else 0
    for tile in range(whole_tiles):
        total, weight, level, row_peak = _absorb_tile(
            total, weight, level, row_peak, q, q_scale, K, V, KScales, first_tile + tile, None, D, QUERIES, KEYS, TMA
        )
    rows = first_row + tl.arange(0, QUERIES)
    for tile in tl.range(whole_tiles, tl.cdiv(key_count, KEYS), num_stages=1):
        columns = (tile * KEYS + tl.arange(0, KEYS))[None, :]
        visible = columns < key_count
        if Mask is not None:
            mask = Mask + batch.to(tl.int64) * mask_strides[0] + head.to(tl.int64) * mask_strides[1]
            mask += rows.to(tl.int64)[:, None] * mask_strides[2] + columns.to(tl.int64) * mask_strides[3]
            visible = tl.load(mask, visible & (rows < tokens)[:, None], 0) != 0
        total, weight, level, row_peak = _absorb_tile(
            total, weight, level, row_peak, q, q_scale, K, V, KScales, first_tile + tile, visible, D, QUERIES, KEYS, TMA
        )

    channels = tl.arange(0, D)[None, :]
    stats = Stats + kv_head * 4 * D + channels
    out = total * (1.0 / weight)[:, None] * tl.load(stats + 2 * D) + tl.load(stats + D)
    out = tl.where(weight[:, None] == 0, 0.0, out).to(Out.dtype.element_ty)
    out_rows = (batch.to(tl.int64) * tokens + rows) * heads + head
    tl.store(Out + out_rows[:, None] * WIDTH + channels, out, (rows < tokens)[:, None] & (channels < WIDTH))
    if Lse is not None:
        lse = Lse + batch_head.to(tl.int64) * tokens + rows
        tl.store(lse, tl.load(lse, rows < tokens) + (level - LOG2_P_RANGE + tl.log2(weight)) / LOG2_E, rows < tokens)
