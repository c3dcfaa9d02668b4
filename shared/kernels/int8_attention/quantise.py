"""Triton kernels that turn Q, K and V into the attention kernel's operands.

Inputs are [batch, tokens, heads, WIDTH] with any strides but the last. D is WIDTH padded to 64 or 128.
A key is live unless it lies past its length or no query sees it; other keys are never read.
"""

import triton
import triton.language as tl

from shared.kernels.cache_keys import settle_cache_keys
from shared.kernels.int8_attention import scheme
from shared.kernels.int8_attention.softmax import higher, stored_key
from shared.kernels.rowwise import SMALLEST_PEAK, round_to_int8, turn

P_OFFSET = tl.constexpr(scheme.P_OFFSET)
LOG2_E = tl.constexpr(scheme.LOG2_E)


@triton.jit
def _load_tile(X, strides, batch, head, rows, live, WIDTH: tl.constexpr, D: tl.constexpr):
    """Rows of one head in fp32, with zeros for padding and for rows that are not live."""
    channels = tl.arange(0, D)[None, :]
    start = X + batch.to(tl.int64) * strides[0] + head.to(tl.int64) * strides[2]
    pointers = start + rows.to(tl.int64)[:, None] * strides[1] + channels
    return tl.load(pointers, live[:, None] & (channels < WIDTH), 0.0).to(tl.float32)


@triton.jit
def _live_keys(Lengths, Seen, batch, batch_head, rows, tokens):
    """Which of these keys are live."""
    live = rows < tokens
    if Lengths is not None:
        live &= rows < tl.load(Lengths + batch)
    if Seen is not None:
        live &= tl.load(Seen + batch_head.to(tl.int64) * tokens + rows, rows < tokens, 0) != 0
    return live


@triton.jit
def _store_sum(Sums, tile, x, WIDTH: tl.constexpr):
    """Stores a tile's sum over its rows, if the caller wants it."""
    if Sums is not None:
        channels = tl.arange(0, x.shape[1])
        tl.store(Sums + tile * WIDTH + channels, tl.sum(x, 0), channels < WIDTH)


@triton.jit
def _load_rotation(Rotation, D: tl.constexpr):
    """The Hadamard matrix. It is as large as a tile or two, so each program uses it for several heads."""
    return tl.load(Rotation + tl.arange(0, D)[:, None] * D + tl.arange(0, D)[None, :])


@triton.jit
def _rotate(x, matrix, AXIS: tl.constexpr):
    """Returns x rotated and divided by its former peak along AXIS, which keeps any input within fp16, and that peak."""
    peak = tl.maximum(tl.max(tl.abs(x), AXIS, keep_dims=True), SMALLEST_PEAK)
    return tl.dot((x * (1.0 / peak)).to(tl.float16), matrix), tl.sum(peak, AXIS)


@triton.jit(do_not_specialize=["heads", "tokens", "span"])
def measure(
    K, V, Lengths, Seen, Parts, k_strides, v_strides, heads, tokens, span,
    WIDTH: tl.constexpr, D: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Per span of keys and channel: sum of K, sum of V, count of live keys, maximum of V, maximum of -V."""
    batch_head = tl.program_id(0)
    part = tl.program_id(1)
    batch = batch_head // heads
    head = batch_head % heads
    k_sum = tl.zeros((ROWS, D), tl.float32)
    v_sum = tl.zeros((ROWS, D), tl.float32)
    high = tl.full((ROWS, D), -float("inf"), tl.float32)
    low = tl.full((ROWS, D), float("inf"), tl.float32)
    count = tl.zeros((ROWS,), tl.float32)
    for start in range(0, span, ROWS):
        rows = part * span + start + tl.arange(0, ROWS)
        live = _live_keys(Lengths, Seen, batch, batch_head, rows, tokens)
        k_sum += _load_tile(K, k_strides, batch, head, rows, live, WIDTH, D)
        v = _load_tile(V, v_strides, batch, head, rows, live, WIDTH, D)
        v_sum += v
        high = tl.where(live[:, None], tl.maximum(high, v), high)
        low = tl.where(live[:, None], tl.minimum(low, v), low)
        count += live.to(tl.float32)
    out = Parts + (batch_head.to(tl.int64) * tl.num_programs(1) + part) * 5 * D + tl.arange(0, D)
    tl.store(out, tl.sum(k_sum, 0))
    tl.store(out + D, tl.sum(v_sum, 0))
    tl.store(out + 2 * D, tl.sum(count))
    tl.store(out + 3 * D, tl.max(high, 0))
    tl.store(out + 4 * D, -tl.min(low, 0))


@triton.jit(do_not_specialize=["parts"])
def summarise(Parts, Stats, parts, D: tl.constexpr, MOST_PARTS: tl.constexpr, V_RANGE: tl.constexpr):
    """Per channel: mean of K, mean of V, scale of V, that scale over the count of live keys."""
    batch_head = tl.program_id(0).to(tl.int64)
    part = tl.arange(0, MOST_PARTS)[:, None]
    source = Parts + (batch_head * parts + part) * 5 * D + tl.arange(0, D)[None, :]
    count = tl.maximum(tl.sum(tl.load(source + 2 * D, part < parts, 0.0), 0), 1.0)
    v_mean = tl.sum(tl.load(source + D, part < parts, 0.0), 0) / count
    above = tl.max(tl.load(source + 3 * D, part < parts, -float("inf")), 0) - v_mean
    below = tl.max(tl.load(source + 4 * D, part < parts, -float("inf")), 0) + v_mean
    out = Stats + batch_head * 4 * D + tl.arange(0, D)
    tl.store(out, tl.sum(tl.load(source, part < parts, 0.0), 0) / count)
    tl.store(out + D, v_mean)
    v_scale = tl.maximum(tl.maximum(above, below), SMALLEST_PEAK) / V_RANGE
    tl.store(out + 2 * D, v_scale)
    tl.store(out + 3 * D, v_scale / count)


@triton.jit(do_not_specialize=["heads", "tokens", "at_once"])
def keys(
    K, Lengths, Seen, Stats, Rotation, Out, Scales, Sums, strides, at_once, heads, tokens,
    WIDTH: tl.constexpr, D: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Centres, rotates and rounds tiles of K to [KEYS, D] INT8, each with one scale."""
    rows = tl.program_id(1) * KEYS + tl.arange(0, KEYS)
    channels = tl.arange(0, D)[None, :]
    matrix = _load_rotation(Rotation, D)
    for batch_head in range(tl.program_id(0) * at_once, (tl.program_id(0) + 1) * at_once):
        batch = tl.cast(batch_head // heads, tl.int64)
        head = tl.cast(batch_head % heads, tl.int64)
        tile = (batch * heads + head) * tl.num_programs(1) + tl.program_id(1)
        live = _live_keys(Lengths, Seen, batch, batch * heads + head, rows, tokens)
        k = _load_tile(K, strides, batch, head, rows, live, WIDTH, D)
        _store_sum(Sums, tile, k, WIDTH)
        mean = tl.load(Stats + batch_head * 4 * D + channels)
        k, former_peak = _rotate(tl.where(live[:, None], k - mean, 0.0), matrix, None)
        peak = tl.maximum(tl.max(tl.abs(k)), 1.0)  # rotated, anything but zeros reaches at least 1
        # An integer cannot hold a NaN, so the scale carries it.
        tl.store(Scales + tile, former_peak * peak / 127.0 + 0.0 * tl.sum(mean))
        out = Out + (tile * KEYS + tl.arange(0, KEYS)[:, None]) * D + channels
        tl.store(out, round_to_int8(k * (127.0 / peak)))


@triton.jit(do_not_specialize=["heads", "tokens"])
def values(
    V, Lengths, Seen, Stats, Out, Sums, RoundedSums, Offsets, strides, heads, tokens,
    WIDTH: tl.constexpr, D: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Centres, scales and transposes one tile of V to [D, KEYS]. INT8 also gets its `Offsets`."""
    batch_head = tl.program_id(0)
    batch = tl.program_id(0) // heads
    tile = batch_head.to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    place = tl.arange(0, KEYS)
    channels = tl.arange(0, D)[None, :]
    rows = tl.program_id(1) * KEYS + stored_key(place)
    live = _live_keys(Lengths, Seen, batch, batch_head, rows, tokens)
    v = _load_tile(V, strides, batch, batch_head % heads, rows, live, WIDTH, D)
    _store_sum(Sums, tile, v, WIDTH)
    stats = Stats + batch_head * 4 * D + channels
    v = tl.where(live[:, None], (v - tl.load(stats + D)) * (1.0 / tl.load(stats + 2 * D)), 0.0)
    # A block's mean can lie just outside the range. FP8 saturates by itself.
    v = v.to(Out.dtype.element_ty) if Offsets is None else round_to_int8(tl.clamp(v, -127.0, 127.0))
    tl.store(Out + (tile * D + channels) * KEYS + place[:, None], v)
    sums = tl.sum(v.to(tl.float32), 0, keep_dims=True)
    tl.store(RoundedSums + tile * D + channels, sums)
    if Offsets is not None:
        tl.store(Offsets + tile * D + channels, sums.to(tl.int32) * P_OFFSET)


@triton.jit(do_not_specialize=["heads", "tokens", "group", "kv_batch_stride", "at_once"])
def queries(
    Q, Stats, Rotation, Out, Scales, Lse, Gain, Rope, Squares,
    strides, at_once, heads, tokens, group, kv_batch_stride, softmax_scale,
    WIDTH: tl.constexpr, D: tl.constexpr, QUERIES: tl.constexpr,
):  # fmt: skip
    """Rotates and rounds a tile of Q, with a scale per row that leads to base-2 logits.

    `Lse` receives what centring K took from each row's logits. With a `Gain`, Q still lacks its RMS norm and `Rope`.
    All but the norm's division happens here; that only changes the scales, so the caller does it from `Squares`.
    """
    rows = tl.program_id(1) * QUERIES + tl.arange(0, QUERIES)
    channels = tl.arange(0, D)[None, :]
    matrix = _load_rotation(Rotation, D)
    if Gain is not None:
        rope = tl.load(Rope + rows[:, None] * WIDTH + channels, (rows < tokens)[:, None] & (channels < WIDTH), 0.0)
    for batch_head in range(tl.program_id(0) * at_once, (tl.program_id(0) + 1) * at_once):
        batch = tl.cast(batch_head // heads, tl.int64)
        head = tl.cast(batch_head % heads, tl.int64)
        out_rows = (batch * heads + head) * tl.num_programs(1) * QUERIES + rows
        q = _load_tile(Q, strides, batch, head, rows, rows < tokens, WIDTH, D)
        if Gain is not None:
            tl.store(Squares + out_rows, tl.sum(q * q, 1))
            q = turn(q * tl.load(Gain + head * WIDTH + channels, channels < WIDTH, 0.0).to(tl.float32), rope)
        if Lse is not None:
            k_mean = tl.load(Stats + (batch * kv_batch_stride + head // group) * 4 * D + channels)
            tl.store(Lse + (batch * heads + head) * tokens + rows, tl.sum(q * k_mean, 1) * softmax_scale, rows < tokens)
        q, former_peak = _rotate(q, matrix, 1)
        peak = higher(tl.max(tl.abs(q), 1), 1.0)  # the rotation spreads a NaN over its row
        tl.store(Scales + out_rows, former_peak * softmax_scale * peak * (LOG2_E / 127.0 / D))
        tl.store(Out + out_rows[:, None] * D + channels, round_to_int8(q * (127.0 / peak)[:, None]))


settle_cache_keys(globals())
