"""Triton kernels that read a token's row once and leave it ready for the next matmul."""

import triton
import triton.language as tl

from shared.kernels import plain
from shared.kernels.cache_keys import settle_cache_keys

EPSILON = tl.constexpr(plain.EPSILON)
SMALLEST_PEAK = tl.constexpr(plain.SMALLEST_PEAK)


@triton.jit
def round_to_int8(x):
    """Rounds values of -127 to 127 to the nearest integer."""
    # Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
    return (x + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def _rotate(x, GROUP: tl.constexpr):
    """The rotation of `rotation.rotate`, as one 4 x 4 butterfly for each base-4 digit of a channel's place."""
    for digit in tl.static_range(4):
        if 4**digit < GROUP:
            # Each value becomes half of its four's sum, less the value opposite. Two sums of pairs give that.
            fours = x.reshape(x.numel // 4 ** (digit + 1), 2, 2, 4**digit)
            pair_sums = tl.sum(fours, 2, keep_dims=True)
            differences = fours - 0.5 * pair_sums
            x = (pair_sums - fours + tl.sum(differences, 1, keep_dims=True)).reshape(x.shape)
    return x


@triton.jit
def _store_row(values, Out, Scale, row, columns, WIDTH: tl.constexpr, ROTATION: tl.constexpr = 1):
    """Stores a row in the type of `Out`. With a `Scale`, it is first rotated and scaled to 8 bits."""
    if Scale is not None:
        values = _rotate(values, ROTATION)
        peak = tl.maximum(tl.max(tl.abs(values)), SMALLEST_PEAK)
        if Out.dtype.element_ty == tl.int8:
            # An integer cannot hold a NaN, so the scale carries it.
            tl.store(Scale + row, peak / 127.0 + 0.0 * tl.sum(values))
            values = round_to_int8(values * (127.0 / peak))
        else:
            tl.store(Scale + row, peak / 448.0)
            values = values * (448.0 / peak)
    tl.store(Out + row * WIDTH + columns, values.to(Out.dtype.element_ty), columns < WIDTH)


@triton.jit
def _load_row(Table, start, columns, WIDTH: tl.constexpr):
    return tl.load(Table + start + columns, columns < WIDTH, 0.0).to(tl.float32)


@triton.jit
def add_norm(
    X, Branch, Gate, Weight, Bias, Groups, Out, Scale, ROTATION: tl.constexpr, gate_stride, norm_stride,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, RMS_EPSILON: tl.constexpr,
):  # fmt: skip
    """X += Gate * Branch, then Out = norm(X) * Weight + Bias. Either half may be left out.

    It is a layer norm or, with an `RMS_EPSILON`, an RMS norm.
    """
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    group = 0 if Groups is None else tl.load(Groups + row)
    x = _load_row(X, row * WIDTH, columns, WIDTH)
    if Branch is not None:
        branch = _load_row(Branch, row * WIDTH, columns, WIDTH)
        if Gate is not None:
            branch *= _load_row(Gate, group * gate_stride, columns, WIDTH)
        x += branch
        tl.store(X + row * WIDTH + columns, x, columns < WIDTH)
    if Out is not None:
        if RMS_EPSILON is None:
            x = tl.where(columns < WIDTH, x - tl.sum(x) / WIDTH, 0.0)
            x *= tl.rsqrt(tl.sum(x * x) / WIDTH + EPSILON)
        else:
            x *= tl.rsqrt(tl.sum(x * x) / WIDTH + RMS_EPSILON)
        x *= _load_row(Weight, group * norm_stride, columns, WIDTH)
        x += _load_row(Bias, group * norm_stride, columns, WIDTH)
        _store_row(x, Out, Scale, row, columns, WIDTH, ROTATION)


@triton.jit
def turn(x, rope):
    """RoPE: rotates adjacent pairs by the (cos, sin) that lie at their places in `rope`."""
    cos, sin = tl.split(rope.reshape(x.numel // 2, 2))
    even, odd = tl.split(x.reshape(x.numel // 2, 2))
    return tl.join(even * cos - odd * sin, even * sin + odd * cos).reshape(x.shape)


@triton.jit
def inverse_rms(X, Out, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """One over the root mean square of each row."""
    row = tl.program_id(0).to(tl.int64)
    x = _load_row(X, row * WIDTH, tl.arange(0, BLOCK), WIDTH)
    tl.store(Out + row, tl.rsqrt(tl.sum(x * x) / WIDTH + EPSILON))


@triton.jit
def rms_rope(X, Weight, Rope, WIDTH: tl.constexpr, HEAD: tl.constexpr, BLOCK: tl.constexpr):
    """In place: an RMS norm and, with a `Rope`, the rotary embedding."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    x = _load_row(X, row * WIDTH, columns, WIDTH)
    x *= tl.rsqrt(tl.sum(x * x) / WIDTH + EPSILON) * _load_row(Weight, 0, columns, WIDTH)
    if Rope is not None:
        x = turn(x, tl.load(Rope + row * HEAD + columns % HEAD))
    _store_row(x, X, None, row, columns, WIDTH)


@triton.jit
def head_rms_rope(
    X, Weight, Rope, RMS_EPSILON: tl.constexpr, HEADS: tl.constexpr, HEAD: tl.constexpr, PAIRS: tl.constexpr,
    HEADS_BLOCK: tl.constexpr, PAIRS_BLOCK: tl.constexpr, REST_BLOCK: tl.constexpr,
):  # fmt: skip
    """`Kernels.head_rms_rope`. A head is read in three parts: the two that turn together, and the rest."""
    row = tl.program_id(0).to(tl.int64)
    heads = tl.arange(0, HEADS_BLOCK)[:, None]
    pairs = tl.arange(0, PAIRS_BLOCK)[None, :]
    others = 2 * PAIRS + tl.arange(0, REST_BLOCK)[None, :]
    starts = X + (row * HEADS + heads) * HEAD
    is_pair = (heads < HEADS) & (pairs < PAIRS)
    is_other = (heads < HEADS) & (others < HEAD)
    first = tl.load(starts + pairs, is_pair, 0.0).to(tl.float32)
    second = tl.load(starts + PAIRS + pairs, is_pair, 0.0).to(tl.float32)
    rest = tl.load(starts + others, is_other, 0.0).to(tl.float32)

    squares = tl.sum(first * first + second * second, 1) + tl.sum(rest * rest, 1)
    inverse = tl.rsqrt(squares / HEAD + RMS_EPSILON)[:, None]
    first *= inverse * _load_row(Weight, 0, pairs, PAIRS)
    second *= inverse * _load_row(Weight, PAIRS, pairs, PAIRS)
    rest *= inverse * _load_row(Weight, 0, others, HEAD)

    cos = tl.load(Rope + 2 * (row * PAIRS + pairs), pairs < PAIRS, 0.0)
    sin = tl.load(Rope + 2 * (row * PAIRS + pairs) + 1, pairs < PAIRS, 0.0)
    tl.store(starts + pairs, (first * cos - second * sin).to(X.dtype.element_ty), is_pair)
    tl.store(starts + PAIRS + pairs, (second * cos + first * sin).to(X.dtype.element_ty), is_pair)
    tl.store(starts + others, rest.to(X.dtype.element_ty), is_other)


@triton.jit
def swiglu(Gate, Value, Out, Scale, ROTATION: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Out = SiLU(Gate) * Value, quantised."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    gate = _load_row(Gate, row * WIDTH, columns, WIDTH)
    x = gate * tl.sigmoid(gate) * _load_row(Value, row * WIDTH, columns, WIDTH)
    _store_row(x, Out, Scale, row, columns, WIDTH, ROTATION)


@triton.jit(do_not_specialize=["frames", "rows"])
def silu_heads(
    X, Taps, Gains, Out, frames, rows, HEADS: tl.constexpr, UNIT: tl.constexpr, REACH: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """`Kernels.silu_heads`, for `ROWS` rows of one frame and head."""
    program = tl.program_id(0).to(tl.int64)
    frame = program % frames
    head = program // frames % HEADS
    row = program // (frames * HEADS) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    is_real = (row < rows) & (columns < WIDTH)

    x = tl.zeros((ROWS, BLOCK), tl.float32)
    for tap in tl.static_range(2 * REACH + 1):
        source = frame + tap - REACH
        is_there = is_real & (source >= 0) & (source < frames)
        term = tl.load(X + ((source * rows + row) * HEADS + head) * WIDTH + columns, is_there, 0.0).to(tl.float32)
        if Taps is not None:
            term *= _load_row(Taps, (tap * HEADS + head) * WIDTH, columns, WIDTH)
        x += term
    x *= tl.sigmoid(x)
    if UNIT:
        x /= tl.maximum(tl.sqrt(tl.sum(x * x, 1, keep_dims=True)), EPSILON)
    if Gains is not None:
        x *= tl.load(Gains + (frame * rows + row) * HEADS + head, row < rows, 0.0).to(tl.float32)
    tl.store(Out + ((frame * HEADS + head) * rows + row) * WIDTH + columns, x.to(Out.dtype.element_ty), is_real)


@triton.jit
def gated_head_rms(
    X, Weight, Gate, Out, Scale, ROTATION: tl.constexpr, HEAD: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    """`Kernels.gated_head_rms`, for heads whose width is a power of two."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    heads = _load_row(X, row * WIDTH, columns, WIDTH).reshape(BLOCK // HEAD, HEAD)
    heads *= tl.rsqrt(tl.sum(heads * heads, 1, keep_dims=True) / HEAD + EPSILON)
    heads *= tl.load(Weight + tl.arange(0, HEAD)).to(tl.float32)[None, :]
    x = heads.reshape(BLOCK) * tl.sigmoid(_load_row(Gate, row * WIDTH, columns, WIDTH))
    _store_row(x, Out, Scale, row, columns, WIDTH, ROTATION)


@triton.jit
def activate(X, Out, Scale, ROTATION: tl.constexpr, GELU: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Quantises a row, after a GELU if asked."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    x = _load_row(X, row * WIDTH, columns, WIDTH)
    if GELU:
        # tanh-GELU is x * sigmoid(2u); the constants are -2 log2(e) sqrt(2 / pi) times 1 and 0.044715.
        x = x / (1.0 + tl.exp2(x * (-2.302208198144325 - 0.1029432395800235 * x * x)))
    _store_row(x, Out, Scale, row, columns, WIDTH, ROTATION)


@triton.jit(do_not_specialize=["rows", "terms", "keep", "norm"])
def sum_rms_silu(
    Terms, Bias, Weight, Out, rows, terms, keep, norm, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr
):  # fmt: skip
    """`Kernels.sum_rms_silu`. Its options are run-time arguments, so that each width compiles once."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    place = row * WIDTH + columns
    inside = (row < rows) & (columns < WIDTH)
    x = _load_row(Bias, 0, columns, WIDTH)
    for term in tl.static_range(len(Terms)):
        x += tl.load(Terms[term] + place, inside & (term < terms), 0.0).to(tl.float32)
    tl.store(Terms[0] + place, x.to(Out.dtype.element_ty), inside & (keep != 0))
    if norm != 0:
        x *= tl.rsqrt(tl.sum(x * x, 1) / WIDTH + SMALLEST_PEAK)[:, None] * _load_row(Weight, 0, columns, WIDTH)
        tl.store(Out + place, (x * tl.sigmoid(x)).to(Out.dtype.element_ty), inside)


settle_cache_keys(globals())
