"""The attention loop over quantised operands, dense or over listed blocks of keys.

V comes with one of two helpers, and the other is None. FP8 has `spread`, with which the matrix unit sums P's rows.
INT8 has `Offsets`: for each tile and channel, what lowering P by `scheme.P_OFFSET` takes from the product.
"""

import math

import triton
import triton.language as tl

from shared.kernels.int8_attention import scheme, softmax
from shared.kernels.int8_attention.softmax import CODES_PER_OCTAVE, NOTHING

LOG2_BLOCK = tl.constexpr(math.log2(scheme.BLOCK))
SUM_COLUMNS = tl.constexpr(scheme.SUM_COLUMNS)
HIDDEN = tl.constexpr(-(2**30))  # the logit of a key that a query may not see
# An integer sum that starts from this number's bits is also the fp32 number BIAS + sum, which saves converting it.
BIAS = tl.constexpr(1.5 * 2**23)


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
    """A tile's integer logits, and for each row the largest, the base-2 logit per step, and the peak.

    Without TMA, that is on RTX cards, logits and their largest are fp32 and `BIAS` too high.
    """
    step = q_scale * tl.load(KScales + tile)
    k = _load_tile(K, tile, KEYS, D, TMA)
    if TMA:
        logits = tl.dot(q, k.T, out_dtype=tl.int32)
    else:
        start = tl.full((q.shape[0], KEYS), BIAS, tl.float32).to(tl.int32, bitcast=True)
        logits = tl.dot(q, k.T, start, out_dtype=tl.int32).to(tl.float32, bitcast=True)
    if visible is not None:
        logits = tl.where(visible, logits, HIDDEN)
    largest = tl.max(logits, 1).to(tl.float32)
    peak = (largest if TMA else largest - BIAS) * step
    if visible is not None:
        peak = tl.where(largest > HIDDEN, peak, NOTHING)
    return logits, largest, step, peak


@triton.jit
def _probabilities(logits, largest, step, peak, level, visible, sizes, spread):
    """As a matrix operand, and a matrix whose rows have the same sums."""
    x = softmax.exponents(logits, largest, step, peak, level, spread is not None)
    if visible is not None:
        x = tl.where(visible, x, -float("inf"))
    if spread is None:
        shares = tl.exp2(x)
        if sizes is not None:
            shares *= sizes.to(tl.float32) * 2**-LOG2_BLOCK
        p = softmax.to_int8(softmax.in_stored_order(shares))
    else:
        if sizes is not None:
            x += (tl.log2(tl.maximum(sizes, 1).to(tl.float32)) - LOG2_BLOCK) * CODES_PER_OCTAVE
        p = softmax.decode(softmax.in_stored_order(x))
        shares = tl.dot(p, spread)
    return p, shares


@triton.jit
def _int8_product(p, V, Offsets, tile, CHANNELS: tl.constexpr):
    offsets = tl.load(Offsets + tile.to(tl.int64) * CHANNELS + tl.arange(0, CHANNELS))
    v = _load_tile(V, tile, CHANNELS, p.shape[1], False)
    return tl.dot(p, v.T, offsets[None, :].broadcast_to(p.shape[0], CHANNELS), out_dtype=tl.int32)


@triton.jit
def _weigh_values(p, V, Offsets, tile, D: tl.constexpr, TMA: tl.constexpr):
    """P times a tile of V, in fp32."""
    if Offsets is None:
        product = tl.dot(p, _load_tile(V, tile, D, p.shape[1], TMA).T)
    elif p.shape[0] >= D:
        product = _int8_product(p, V, Offsets, tile, D)
    else:
        # In two halves: Triton would share out a wide product's columns among the warps, which then exchange all of P.
        left = _int8_product(p, V, Offsets, 2 * tile, D // 2)
        right = _int8_product(p, V, Offsets, 2 * tile + 1, D // 2)
        product = tl.join(left, right).permute(0, 2, 1).reshape(p.shape[0], D)
    return product.to(tl.float32)


@triton.jit
def _absorb_tile(
    total, weight, level, row_peak, q, q_scale, spread, K, KScales, V, Offsets, tile, visible, sizes,
    D: tl.constexpr, KEYS: tl.constexpr, TMA: tl.constexpr, padding=None,
):  # fmt: skip
    """Adds one tile of keys to the running softmax.

    With `sizes`, each key stands for that many, up to a block's worth.
    `padding` counts the zero keys at the end of an INT8 tile that has no mask.
    """
    logits, largest, step, peak = _score(q, q_scale, K, KScales, tile, visible, D, KEYS, TMA)
    if sizes is not None:
        peak += LOG2_BLOCK
    level, row_peak, carry = softmax.advance(level, row_peak, peak)
    p, shares = _probabilities(logits, largest, step, peak, level, visible, sizes, spread)
    weight = weight * carry + tl.sum(shares, 1)
    if padding is not None:
        # Their values are zero too, so only the weight has to lose them. K is centred, so a logit of zero is
        # the row's mean, and cannot drown the real keys.
        slope, shift = softmax.slope_and_shift(largest, step, peak, level, False)
        weight -= padding * tl.exp2(tl.fma(tl.full(slope.shape, BIAS, tl.float32), slope, shift))
    # Each tile has a scale of its own, and the FP8 unit sums in about 13 bits. So tiles join the total in fp32.
    return tl.fma(total, carry[:, None], _weigh_values(p, V, Offsets, tile, D, TMA)), weight, level, row_peak


@triton.jit
def _absorb_pair(
    total, weight, level, row_peak, q, q_scale, spread, K, KScales, V, one, two,
    D: tl.constexpr, KEYS: tl.constexpr, TMA: tl.constexpr,
):  # fmt: skip
    """Two whole FP8 tiles for one update of the total, which is most of a small tile's cost."""
    logits_1, largest_1, step_1, peak_1 = _score(q, q_scale, K, KScales, one, None, D, KEYS, TMA)
    logits_2, largest_2, step_2, peak_2 = _score(q, q_scale, K, KScales, two, None, D, KEYS, TMA)
    level, row_peak, carry = softmax.advance(level, row_peak, softmax.higher(peak_1, peak_2))
    p_1, shares_1 = _probabilities(logits_1, largest_1, step_1, peak_1, level, None, None, spread)
    p_2, shares_2 = _probabilities(logits_2, largest_2, step_2, peak_2, level, None, None, spread)
    weight = weight * carry + tl.sum(shares_1 + shares_2, 1)
    v_1, v_2 = _load_tile(V, one, D, KEYS, TMA), _load_tile(V, two, D, KEYS, TMA)
    product = tl.dot(p_2, v_2.T, tl.dot(p_1, v_1.T))
    return tl.fma(total, carry[:, None], product), weight, level, row_peak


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
    Q, QScales, K, KScales, V, Offsets, Stats, Spread, Lengths, Mask, Out, Bound, Lse,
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

    tiles, rows = tl.cdiv(key_count, KEYS), tl.program_id(0) % query_tiles * QUERIES + tl.arange(0, QUERIES)
    if Mask is None and Offsets is not None:
        # One loop for all INT8 tiles: a second one, for the last tile, would push this one's values out of registers.
        for tile in range(tiles):
            total, weight, level, row_peak = _absorb_tile(
                total, weight, level, row_peak, q, q_scale, spread, K, KScales, V, Offsets, first + tile, None, None,
                D, KEYS, TMA, tl.maximum((tile + 1) * KEYS - key_count, 0),
            )  # fmt: skip
    else:
        unmasked = key_count // KEYS if Mask is None else 0
        for tile in range(unmasked):
            total, weight, level, row_peak = _absorb_tile(
                total, weight, level, row_peak, q, q_scale, spread, K, KScales, V, Offsets, first + tile, None, None,
                D, KEYS, TMA,
            )  # fmt: skip
        for tile in tl.range(unmasked, tiles, num_stages=1):
            columns = (tile * KEYS + tl.arange(0, KEYS))[None, :]
            visible = columns < key_count
            if Mask is not None:
                mask = Mask + batch.to(tl.int64) * mask_strides[0] + head.to(tl.int64) * mask_strides[1]
                mask += rows.to(tl.int64)[:, None] * mask_strides[2] + columns.to(tl.int64) * mask_strides[3]
                visible = tl.load(mask, visible & (rows < tokens)[:, None], 0) != 0
            total, weight, level, row_peak = _absorb_tile(
                total, weight, level, row_peak, q, q_scale, spread, K, KScales, V, Offsets, first + tile, visible, None,
                D, KEYS, TMA,
            )  # fmt: skip

    channels = tl.arange(0, D)[None, :]
    softmax.store(total, weight, Stats + kv_head * 4 * D, Out, Bound, batch_head, rows, channels, heads, tokens, WIDTH)
    if Lse is not None:
        softmax.add_lse(Lse, weight, level, batch_head, rows, tokens, Spread is not None)


@triton.jit(do_not_specialize=["blocks"])
def list_blocks(Chosen, Sizes, Lists, LeftOut, blocks, BLOCK: tl.constexpr, MOST: tl.constexpr):
    """Turns a row of choices into: how many whole blocks, how many in all, then their numbers, whole ones first.

    `LeftOut` receives how many keys each block leaves to its mean, padded to whole tiles: none if it is chosen.
    """
    row, block = tl.program_id(0).to(tl.int64), tl.arange(0, MOST)
    chosen = tl.load(Chosen + row * blocks + block, block < blocks, 0) != 0
    sizes = tl.load(Sizes + block, block < blocks, 0)
    whole = chosen & (sizes == BLOCK)
    if LeftOut is not None:
        padded = tl.cdiv(blocks, BLOCK) * BLOCK
        tl.store(LeftOut + row * padded + block, tl.where(chosen, 0, sizes), block < padded)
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
    first, choice = batch_head * blocks, (tl.program_id(0) % choice_rows).to(tl.int64)
    q, q_scale, total, weight, level, row_peak = _begin(Q, QScales, D, BLOCK)
    spread = None if Spread is None else _load_spread(Spread, BLOCK)

    # The main loop, over whole blocks, comes last, so that the other two hold no registers during it.
    columns = tl.arange(0, BLOCK)
    if MeanKScales is not None:
        tiles = tl.cdiv(blocks, BLOCK)
        for tile in range(tiles):
            sizes = tl.load(LeftOut + (choice * tiles + tile) * BLOCK + columns)[None, :]
            total, weight, level, row_peak = _absorb_tile(
                total, weight, level, row_peak, q, q_scale, spread, MeanK, MeanKScales, MeanV, MeanOffsets,
                batch_head * tiles + tile, sizes > 0, sizes, D, BLOCK, TMA,
            )  # fmt: skip
    listed = Lists + choice * (blocks + 2) + 2
    whole = tl.load(listed - 2).to(tl.int32)
    if Offsets is None:
        whole = whole // 2 * 2  # FP8 blocks go in pairs; two INT8 blocks would not fit in the registers
    for place in range(whole, tl.load(listed - 1).to(tl.int32)):
        block = tl.load(listed + place)
        total, weight, level, row_peak = _absorb_tile(
            total, weight, level, row_peak, q, q_scale, spread, K, KScales, V, Offsets, first + block,
            columns[None, :] < tl.load(Sizes + block), None, D, BLOCK, TMA,
        )  # fmt: skip
    if Offsets is None:
        for place in range(0, whole, 2):
            one, two = first + tl.load(listed + place), first + tl.load(listed + place + 1)
            total, weight, level, row_peak = _absorb_pair(
                total, weight, level, row_peak, q, q_scale, spread, K, KScales, V, one, two, D, BLOCK, TMA
            )
    else:
        for place in range(whole):
            total, weight, level, row_peak = _absorb_tile(
                total, weight, level, row_peak, q, q_scale, spread, K, KScales, V, Offsets,
                first + tl.load(listed + place), None, None, D, BLOCK, TMA,
            )  # fmt: skip

    rows = tl.program_id(0) % query_tiles * BLOCK + tl.arange(0, BLOCK)
    stats, channels = Stats + batch_head * 4 * D, tl.arange(0, D)[None, :]
    softmax.store(total, weight, stats, Out, None, batch_head, rows, channels, heads, tokens, WIDTH)
