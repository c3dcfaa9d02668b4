"""Matmuls that finish their result before it leaves the registers: an INT8 one with scales, and a LoRA's."""

import triton
import triton.language as tl

TILES = {"BLOCK_M": 128, "BLOCK_N": 128, "BLOCK_K": 64}
LAUNCH = {"num_warps": 4, "num_stages": 4}
LOW_RANK_TILES = 64, 128
ROW_TILES_PER_BAND = tl.constexpr(16)  # neighbouring programs share operands in the L2 cache


@triton.jit(do_not_specialize=["rows"])
def scaled_matmul(
    X, XScale, W, WScale, Bias, Out, rows,
    N: tl.constexpr, K: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    programs_per_band = ROW_TILES_PER_BAND * tl.cdiv(N, BLOCK_N)
    first = tl.program_id(0) // programs_per_band * ROW_TILES_PER_BAND
    band = tl.minimum(tl.cdiv(rows, BLOCK_M) - first, ROW_TILES_PER_BAND)
    place = tl.program_id(0) % programs_per_band
    m = (first + place % band).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    n = place // band * BLOCK_N + tl.arange(0, BLOCK_N)
    k = tl.arange(0, BLOCK_K)
    x_tile = X + tl.minimum(m, rows - 1)[:, None] * K + k[None, :]
    w_tile = W + tl.minimum(n, N - 1)[None, :] * K + k[:, None]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.int32)
    for start in range(0, K, BLOCK_K):
        if K % BLOCK_K == 0:
            x, w = tl.load(x_tile + start), tl.load(w_tile + start)
        else:
            x = tl.load(x_tile + start, k[None, :] < K - start, 0)
            w = tl.load(w_tile + start, k[:, None] < K - start, 0)
        total = tl.dot(x, w, total, out_dtype=tl.int32)
    out = total.to(tl.float32) * tl.load(XScale + m, m < rows)[:, None] * tl.load(WScale + n, n < N)[None, :]
    if Bias is not None:
        out += tl.load(Bias + n, n < N).to(tl.float32)[None, :]
    inside = (m < rows)[:, None] & (n < N)[None, :]
    tl.store(Out + m[:, None] * N + n[None, :], out.to(Out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["rows"])
def add_low_rank(
    Out, Narrow, Up, rows, N: tl.constexpr, RANK: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
):  # fmt: skip
    """Out += Narrow @ Up.T, for a rank that is a multiple of 16. The time goes into reading and writing Out."""
    m = (tl.program_id(0) // tl.cdiv(N, BLOCK_N)).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    n = tl.program_id(0) % tl.cdiv(N, BLOCK_N) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    before = tl.load(Out + m * N + n, (m < rows) & (n < N))
    STEP: tl.constexpr = 64 if RANK % 64 == 0 else 16
    k, total = tl.arange(0, STEP), tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, RANK, STEP):
        narrow = tl.load(Narrow + m * RANK + start + k[None, :], m < rows, 0.0)
        total = tl.dot(narrow, tl.load(Up + n * RANK + start + k[:, None], n < N, 0.0), total)
    tl.store(Out + m * N + n, (total + before).to(Out.dtype.element_ty), (m < rows) & (n < N))
