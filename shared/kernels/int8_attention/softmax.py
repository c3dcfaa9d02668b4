"""The steps of the running (online) softmax that the attention kernels share.

Each query has four numbers of state. `total` sums probabilities times values, and `weight` sums probabilities. Both are
in units of 2^`level`. `row_peak` is the largest base-2 logit so far.

The level follows each tile's own peak, not the row's, so that 8 bits keep the many small probabilities far below a
dominant key.
"""

import triton
import triton.language as tl

from shared.kernels.cache_keys import settle_cache_keys
from shared.kernels.int8_attention import scheme

LOG2_E = tl.constexpr(scheme.LOG2_E)
LOG2_FP8_PEAK = tl.constexpr(scheme.LOG2_FP8_PEAK)
LOG2_INT8_PEAK = tl.constexpr(scheme.LOG2_INT8_PEAK)
CODES_PER_OCTAVE = tl.constexpr(scheme.CODES_PER_OCTAVE)
PEAK_CODE = tl.constexpr(scheme.PEAK_CODE)
NOTHING = tl.constexpr(-1e38)  # stands for -inf as a running maximum; finite, so differences are not NaN
# A tile this many binary orders below the row's peak cannot matter, and the bound keeps the sums within fp32.
DEEPEST_TILE = tl.constexpr(40.0)
# The cap on the dequantisation scale of the integer logits.
# Above it, INT8 rounding already decides the softmax, and fp32 rounding would shift the maximum.
STEEPEST_STEP = tl.constexpr(2**-6)
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
# The assembler makes two instructions of these, which round, clamp and pack four values.
ROUND_TO_BYTES = tl.constexpr("""{
    .reg .s32 a, b, c, d, upper;
    cvt.rni.s32.f32 a, $1; cvt.rni.s32.f32 b, $2; cvt.rni.s32.f32 c, $3; cvt.rni.s32.f32 d, $4;
    cvt.pack.sat.u8.s32.b32 upper, d, c, 0; cvt.pack.sat.u8.s32.b32 $0, b, a, upper;
}""")
ROUND_TO_LOWERED_BYTES = tl.constexpr(ROUND_TO_BYTES.value.replace("}", "xor.b32 $0, $0, 0x80808080; }"))


@triton.jit
def higher(a, b):
    """A maximum that keeps a NaN. A byte cannot hold one, so the level must."""
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def advance(level, row_peak, peak):
    """The next level and row peak, and the factor that brings the sums to that level."""
    row_peak = tl.maximum(row_peak, peak)
    new_level = higher(peak, row_peak - DEEPEST_TILE)
    return new_level, row_peak, tl.exp2(level - new_level)


@triton.jit
def slope_and_shift(largest, step, peak, level, CODED: tl.constexpr):
    """Each row's slope and shift, such that `exponents` = integer logit * slope + shift."""
    step = tl.minimum(step, STEEPEST_STEP)
    # Not simply the difference: fused with the peak's product, that leaves the rounding error of a huge peak.
    shift = tl.where(peak == level, 0.0, peak - level) - largest * step
    if CODED:
        step = step * CODES_PER_OCTAVE
        shift = shift * CODES_PER_OCTAVE + PEAK_CODE
    else:
        shift += LOG2_INT8_PEAK
    return step, shift


@triton.jit
def exponents(logits, largest, step, peak, level, CODED: tl.constexpr):
    """The probabilities' base-2 logarithms or, if CODED, their bytes before rounding."""
    slope, shift = slope_and_shift(largest, step, peak, level, CODED)
    return tl.fma(logits.to(tl.float32), slope[:, None], shift[:, None])


@triton.jit
def stored_key(place):
    """The key at a place in a tile of V.

    V is stored as keys 0 1 8 9 2 3 10 11 ..., so that the logits' registers are already a valid matrix operand.
    """
    return place // 16 * 16 + place // 2 % 2 * 8 + place // 4 % 4 * 2 + place % 2


@triton.jit
def in_stored_order(p):
    """Reorders a tile's columns to match `stored_key`."""
    return p.reshape(p.shape[0], p.shape[1] // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(p.shape)


@triton.jit
def decode(codes):
    """FP8 probabilities from their bytes before rounding."""
    if INTERPRETED:
        rounded = (tl.maximum(codes, 0.0) + 0.5).to(tl.uint8)
    else:
        rounded = tl.inline_asm_elementwise(ROUND_TO_BYTES, "=r,r,r,r,r", [codes], tl.uint8, True, 4)
    return rounded.to(tl.float8e4nv, bitcast=True)


@triton.jit
def to_int8(p):
    """Rounds probabilities of 0 to 255, and lowers them by `scheme.P_OFFSET`."""
    if INTERPRETED:
        lowered = ((tl.minimum(p, 255.0) + 0.5).to(tl.int32) - 128).to(tl.int8)
    else:
        lowered = tl.inline_asm_elementwise(ROUND_TO_LOWERED_BYTES, "=r,r,r,r,r", [p], tl.int8, True, 4)
    return lowered


@triton.jit
def store(total, weight, stats, Out, Bound, batch_head, rows, channels, heads, tokens, WIDTH: tl.constexpr):
    """Normalises the totals, restores V's scale and mean, and stores them.

    With a `Bound`, Out is FP8 in units of it.
    """
    D: tl.constexpr = total.shape[1]
    out = total * (1.0 / weight)[:, None] * tl.load(stats + 2 * D + channels) + tl.load(stats + D + channels)
    if Bound is not None:
        out *= 1.0 / tl.load(Bound)
    out = tl.where(weight[:, None] == 0, 0.0, out).to(Out.dtype.element_ty)
    out_rows = ((batch_head // heads).to(tl.int64) * tokens + rows) * heads + batch_head % heads
    tl.store(Out + out_rows[:, None] * WIDTH + channels, out, (rows < tokens)[:, None] & (channels < WIDTH))


@triton.jit
def add_lse(Lse, weight, level, batch_head, rows, tokens, CODED: tl.constexpr):
    """Adds the logarithm of each row's sum of exponentials to what `Lse` holds."""
    log2_sum = level - (LOG2_FP8_PEAK if CODED else LOG2_INT8_PEAK) + tl.log2(weight)
    lse = Lse + batch_head.to(tl.int64) * tokens + rows
    tl.store(lse, tl.load(lse, rows < tokens) + log2_sum / LOG2_E, rows < tokens)


settle_cache_keys(globals())
