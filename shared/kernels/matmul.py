"""Triton matmuls that finish their result before it leaves the registers: scales, bias and a LoRA's branch."""

import triton
import triton.language as tl

from shared.kernels.cache_keys import settle_cache_keys

ROW_TILES_PER_BAND = tl.constexpr(8)  # neighbouring programs share operands in the L2 cache


@triton.jit
def _scale(total, XScale, WScale, Bias, m, n, rows, N: tl.constexpr):
    """A tile of 8-bit products as real values. `m` is a column of row numbers, and `n` a row of column numbers."""
    out = total.to(tl.float32) * tl.load(XScale + m, m < rows) * tl.load(WScale + n, n < N)
    if Bias is not None:
        out += tl.load(Bias + n, n < N).to(tl.float32)
    return out


@triton.jit
def _add_low_rank(total, Narrow, Up, m, n, rows, N: tl.constexpr, RANK: tl.constexpr):
    """Adds a tile of Narrow @ Up.T, for a rank that is a multiple of 16."""
    STEP: tl.constexpr = 64 if RANK % 64 == 0 else 16
    k = tl.arange(0, STEP)
    for start in tl.range(0, RANK, STEP, num_stages=1):
        narrow = tl.load(Narrow + m * RANK + start + k[None, :], m < rows, 0.0)
        total = tl.dot(narrow, tl.load(Up + n * RANK + start + k[:, None], n < N, 0.0), total)
    return total


@triton.jit(do_not_specialize=["rows"])
def scaled_matmul(
    X, XScale, W, WScale, Bias, Narrow, Up, Out, rows, N: tl.constexpr, K: tl.constexpr, RANK: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Out = X @ W.T + Bias + Narrow @ Up.T. X and W are both INT8 or both FP8, with a scale for each row."""
    programs_per_band = ROW_TILES_PER_BAND * tl.cdiv(N, BLOCK_N)
    first = tl.program_id(0) // programs_per_band * ROW_TILES_PER_BAND
    band = tl.minimum(tl.cdiv(rows, BLOCK_M) - first, ROW_TILES_PER_BAND)
    place = tl.program_id(0) % programs_per_band
    m = (first + place % band).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    n = place // band * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    k = tl.arange(0, BLOCK_K)
    x_tile = X + tl.minimum(m, rows - 1) * K + k[None, :]
    w_tile = W + tl.minimum(n, N - 1) * K + k[:, None]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.int32 if X.dtype.element_ty == tl.int8 else tl.float32)
    for start in range(0, K, BLOCK_K):
        if K % BLOCK_K == 0:
            x = tl.load(x_tile + start)
            w = tl.load(w_tile + start)
        else:
            x = tl.load(x_tile + start, k[None, :] < K - start, 0.0)
            w = tl.load(w_tile + start, k[:, None] < K - start, 0.0)
        total = tl.dot(x, w, total, out_dtype=total.dtype)
    out = _scale(total, XScale, WScale, Bias, m, n, rows, N)
    if Narrow is not None:
        out = _add_low_rank(out, Narrow, Up, m, n, rows, N, RANK)
    tl.store(Out + m * N + n, out.to(Out.dtype.element_ty), (m < rows) & (n < N))


@triton.jit
def _tile(N: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    """This program's rows and columns, with the tiles in reading order."""
    m = (tl.program_id(0) // tl.cdiv(N, BLOCK_N)).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    n = tl.program_id(0) % tl.cdiv(N, BLOCK_N) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    return m, n


@triton.jit(do_not_specialize=["rows"])
def add_low_rank(
    Out, Narrow, Up, rows, N: tl.constexpr, RANK: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
):  # fmt: skip
    """Out += Narrow @ Up.T, after a library's matmul. The time goes into reading and writing Out."""
    m, n = _tile(N, BLOCK_M, BLOCK_N)
    before = tl.load(Out + m * N + n, (m < rows) & (n < N))
    total = _add_low_rank(tl.zeros((BLOCK_M, BLOCK_N), tl.float32), Narrow, Up, m, n, rows, N, RANK)
    tl.store(Out + m * N + n, (total + before).to(Out.dtype.element_ty), (m < rows) & (n < N))


@triton.jit(do_not_specialize=["rows"])
def scale_sums(
    Sums, XScale, WScale, Bias, Out, rows,
    N: tl.constexpr, SUMS_WIDTH: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Turns the INT32 sums of a library's matmul into real values."""
    m, n = _tile(N, BLOCK_M, BLOCK_N)
    inside = (m < rows) & (n < N)
    out = _scale(tl.load(Sums + m * SUMS_WIDTH + n, inside), XScale, WScale, Bias, m, n, rows, N)
    tl.store(Out + m * N + n, out.to(Out.dtype.element_ty), inside)


settle_cache_keys(globals())
