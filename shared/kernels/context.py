"""The fused cross-attention kernel: Q's RMS norm, exact attention to a few keys, and optional FP8 quantisation."""

import triton
import triton.language as tl

from shared.kernels.cache_keys import settle_cache_keys
from shared.kernels.int8_attention.softmax import LOG2_E
from shared.kernels.rowwise import SMALLEST_PEAK

LAUNCH = {"QUERIES": 64, "KEYS": 32, "num_warps": 4, "num_stages": 2}
WIDEST = 128  # the widest head that the kernel takes


@triton.jit
def _attend_to(q, scale, K, V, count, log2_repeats, columns, inside, ROW: tl.constexpr, KEYS: tl.constexpr):
    """A running softmax over one context, whose last key counts 2^log2_repeats times."""
    total = tl.zeros(q.shape, tl.float32)
    weight = tl.zeros((q.shape[0],), tl.float32)
    peak = tl.full((q.shape[0],), -float("inf"), tl.float32)
    for start in range(0, count, KEYS):
        keys = start + tl.arange(0, KEYS)
        place = tl.minimum(keys, count - 1)[:, None] * ROW + columns
        bias = tl.where(keys < count - 1, 0.0, tl.where(keys < count, log2_repeats, -float("inf")))
        logits = tl.dot(q, tl.load(K + place, inside, 0.0).T) * scale[:, None] + bias[None, :]
        new_peak = tl.maximum(peak, tl.max(logits, 1))
        p = tl.exp2(logits - new_peak[:, None])
        carry = tl.exp2(peak - new_peak)
        total = tl.dot(p.to(q.dtype), tl.load(V + place, inside, 0.0), total * carry[:, None])
        weight = weight * carry + tl.sum(p, 1)
        peak = new_peak
    return total * (1.0 / weight)[:, None]


@triton.jit(do_not_specialize=["count", "other_count", "tokens"])
def attend(
    Q, InverseRms, K, V, count, log2_repeats, OtherK, OtherV, other_count, other_log2_repeats,
    Peaks, Out, Scale, tokens,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, D: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """The sum of attention to one or two contexts, for one head and one tile of queries.

    The weight of Q's norm must be in the keys. `Peaks`, the largest |V|, bounds the output and sets its FP8 scale.
    """
    ROW: tl.constexpr = HEADS * WIDTH
    head = tl.program_id(0) % HEADS
    rows = tl.program_id(0) // HEADS * QUERIES + tl.arange(0, QUERIES)
    columns = head * WIDTH + tl.arange(0, D)[None, :]
    inside = tl.arange(0, D)[None, :] < WIDTH
    place = rows.to(tl.int64)[:, None] * ROW + columns
    live = (rows < tokens)[:, None] & inside
    q = tl.load(Q + place, live, 0.0)
    scale = tl.load(InverseRms + rows, rows < tokens, 0.0) * (LOG2_E * WIDTH**-0.5)
    out = _attend_to(q, scale, K, V, count, log2_repeats, columns, inside, ROW, KEYS)
    if OtherK is not None:
        out += _attend_to(q, scale, OtherK, OtherV, other_count, other_log2_repeats, columns, inside, ROW, KEYS)
    if Scale is not None:
        bound = tl.load(Peaks[0]).to(tl.float32) + SMALLEST_PEAK
        if OtherK is not None:
            bound += tl.load(Peaks[1]).to(tl.float32)
        tl.store(Scale + rows, bound / 448.0, (rows < tokens) & (head == 0))
        out *= 448.0 / bound
    tl.store(Out + place, out.to(Out.dtype.element_ty), live)


settle_cache_keys(globals())
