"""The Triton steps that `dense` and `sparse` share: how one tile of quantised keys joins the running softmax.

V comes with one of two helpers, and the other is None. FP8 has `spread`, with which the matrix unit sums P's rows.
INT8 has `Offsets`: for each tile and channel, what lowering P by `scheme.P_OFFSET` takes from the product.
"""

import math

import triton
import triton.language as tl

from shared.kernels.cache_keys import settle_cache_keys
from shared.kernels.int8_attention import scheme, softmax
from shared.kernels.int8_attention.softmax import CODES_PER_OCTAVE, NOTHING

LOG2_BLOCK = tl.constexpr(math.log2(scheme.BLOCK))
SUM_COLUMNS = tl.constexpr(scheme.SUM_COLUMNS)
HIDDEN = tl.constexpr(-(2**30))  # the integer logit of a key that a query may not see; in fp32 it is -inf
LEAST_STEP = tl.constexpr(2.0**-100)  # -inf times a step of zero would be NaN
# An integer sum that starts from this number's bits is also the fp32 number BIAS + sum, which saves converting it.
BIAS = tl.constexpr(1.5 * 2**23)


@triton.jit
def _load_tile(Source, tile, ROWS: tl.constexpr, COLUMNS: tl.constexpr, TMA: tl.constexpr):
    """One tile of an operand that is stored tile by tile."""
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
        logits = tl.where(visible, logits, HIDDEN if TMA else -float("inf"))
    largest = tl.max(logits, 1).to(tl.float32)
    if visible is not None and not TMA:
        largest = tl.maximum(largest, HIDDEN)
        step = softmax.higher(step, LEAST_STEP)
    peak = (largest if TMA else largest - BIAS) * step
    if visible is not None:
        peak = tl.where(largest > HIDDEN, peak, NOTHING)
    return logits, largest, step, peak


@triton.jit
def _probabilities(logits, largest, step, peak, level, visible, fills, spread):
    """A tile's probabilities as an 8-bit matrix operand, and a matrix with the same row sums."""
    x = softmax.exponents(logits, largest, step, peak, level, spread is not None)
    if visible is not None and logits.dtype == tl.int32:
        x = tl.where(visible, x, -float("inf"))
    if spread is None:
        shares = tl.exp2(x)
        if fills is not None:
            shares *= fills
        p = softmax.to_int8(softmax.in_stored_order(shares))
    else:
        if fills is not None:
            x += tl.log2(tl.maximum(fills, 2**-LOG2_BLOCK)) * CODES_PER_OCTAVE
        p = softmax.decode(softmax.in_stored_order(x))
        shares = tl.dot(p, spread)
    return p, shares


@triton.jit
def _int8_product(p, V, Offsets, tile, CHANNELS: tl.constexpr):
    """P times an INT8 tile of V, starting from the offsets that undo P's lowering."""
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
def absorb_tile(
    total, weight, level, row_peak, q, q_scale, spread, K, KScales, V, Offsets, tile, visible, fills,
    D: tl.constexpr, KEYS: tl.constexpr, TMA: tl.constexpr, padding=None,
):  # fmt: skip
    """Adds one tile of keys to the running softmax.

    With `fills`, each key stands for that share of a block of keys.
    `padding` counts the zero keys at the end of an INT8 tile that has no mask.
    """
    logits, largest, step, peak = _score(q, q_scale, K, KScales, tile, visible, D, KEYS, TMA)
    if fills is not None:
        peak += LOG2_BLOCK
    level, row_peak, carry = softmax.advance(level, row_peak, peak)
    p, shares = _probabilities(logits, largest, step, peak, level, visible, fills, spread)
    weight = weight * carry + tl.sum(shares, 1)
    if padding is not None:
        # Their values are zero too, so only the weight has to lose them. K is centred, so a logit of zero is
        # the row's mean, and cannot drown the real keys.
        slope, shift = softmax.slope_and_shift(largest, step, peak, level, False)
        weight -= padding * tl.exp2(tl.fma(tl.full(slope.shape, BIAS, tl.float32), slope, shift))
    # Each tile has a scale of its own, and the FP8 unit sums in about 13 bits. So tiles join the total in fp32.
    return tl.fma(total, carry[:, None], _weigh_values(p, V, Offsets, tile, D, TMA)), weight, level, row_peak


@triton.jit
def absorb_pair(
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
    v_1 = _load_tile(V, one, D, KEYS, TMA)
    v_2 = _load_tile(V, two, D, KEYS, TMA)
    product = tl.dot(p_2, v_2.T, tl.dot(p_1, v_1.T))
    return tl.fma(total, carry[:, None], product), weight, level, row_peak


@triton.jit
def begin(Q, QScales, D: tl.constexpr, QUERIES: tl.constexpr):
    """Loads this program's queries and their scales, and makes the running softmax's first state."""
    q = _load_tile(Q, tl.program_id(0), QUERIES, D, False)
    q_scale = tl.load(QScales + tl.program_id(0).to(tl.int64) * QUERIES + tl.arange(0, QUERIES))
    nothing = tl.full((QUERIES,), NOTHING, tl.float32)
    return q, q_scale, tl.zeros((QUERIES, D), tl.float32), tl.zeros((QUERIES,), tl.float32), nothing, nothing


@triton.jit
def load_spread(Spread, KEYS: tl.constexpr):
    """`scheme.spread`. It is loaded, as the compiler would write a constant to shared memory for every tile."""
    return tl.load(Spread + tl.arange(0, SUM_COLUMNS)[None, :] * KEYS + tl.arange(0, KEYS)[:, None])


settle_cache_keys(globals())
