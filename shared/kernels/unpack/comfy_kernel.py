"""ComfyUI's packed formats, unpacked in one launch. `comfy_twin` has the same formulas."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shared.kernels.cache_keys import settle_cache_keys
from shared.kernels.unpack.comfy_twin import ComfyMatrix

COLUMNS_AT_ONCE = 2048
LONGEST_RUN = 16  # a run is a few neighbouring weights, which share every scale
ROUNDER = tl.constexpr(1.5 * 2**23)  # adding it rounds an fp32 to a whole number, with ties to even


def unpack(matrix: ComfyMatrix, dtype: torch.dtype) -> Tensor:
    """`comfy_twin.unpack` on a card. Every tensor of the matrix must be contiguous."""
    out = matrix.new_output(dtype)
    rows, width = matrix.shape
    run = min(matrix.group, LONGEST_RUN)
    scales_a_row = 0 if matrix.group_scales is None else matrix.group_scales.shape[1]
    unpack_runs[rows, triton.cdiv(width, COLUMNS_AT_ONCE)](
        matrix.codes, matrix.scale, matrix.group_scales, matrix.codebook, out,
        matrix.packing.name, width, matrix.codes.shape[1], scales_a_row, matrix.group, run, COLUMNS_AT_ONCE // run,
    )  # fmt: skip
    return out


@triton.jit
def _as_half(bits):
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _from_e4m3(stored):
    """The value of an FP8 byte, from its bits, since Triton has no FP8 type before sm89."""
    bits = stored.to(tl.int32)
    return tl.where((bits & 0x7F) == 0x7F, float("nan"), _as_half((bits & 0x7F) << 7 | (bits & 0x80) << 8) * 256.0)


@triton.jit
def unpack_runs(
    Codes, Scale, GroupScales, Codebook, Out,
    FORMAT: tl.constexpr, WIDTH: tl.constexpr, BYTES_A_ROW: tl.constexpr, SCALES_A_ROW: tl.constexpr,
    GROUP: tl.constexpr, RUN: tl.constexpr, RUNS: tl.constexpr,
):  # fmt: skip
    """Unpacks part of one row: first each code's level, then its group's scale."""
    row = tl.program_id(0).to(tl.int64)
    first = (tl.program_id(1) * RUNS + tl.arange(0, RUNS)[:, None]) * RUN
    column = first + tl.arange(0, RUN)[None, :]
    stored = first < WIDTH  # a stored row holds whole runs
    group = first // GROUP
    Row = Codes + row * BYTES_A_ROW

    if FORMAT == "mxfp8":
        values = _from_e4m3(tl.load(Row + column, stored, 0))
    else:
        pairs = tl.load(Row + first // 2 + tl.arange(0, RUN // 2)[None, :], stored, 0).to(tl.int32)
        if FORMAT == "nvfp4":
            codes = tl.interleave(pairs >> 4, pairs & 15)
            values = _as_half((codes & 7) << 9 | (codes & 8) << 12) * 16384.0
        else:
            codes = tl.interleave(pairs & 15, pairs >> 4)
            if FORMAT == "convrot_w4a4":
                values = (codes ^ 8) - 8
            elif FORMAT == "w6a8_int8":
                top = tl.load(Row + WIDTH // 2 + column // 4, stored, 0).to(tl.int32) >> (column % 4 * 2)
                values = (codes | (top & 3) << 4) - 32
            elif Codebook is None:
                values = codes - 8
            else:
                values = tl.load(Codebook + codes)

    if FORMAT == "mxfp8" or FORMAT == "nvfp4":
        tile = row // 128 * (SCALES_A_ROW // 4) + group // 4
        byte = tl.load(GroupScales + 512 * tile + 16 * (row % 32) + 4 * (row % 128 // 32) + group % 4, stored, 0)
        if FORMAT == "nvfp4":
            values *= _from_e4m3(byte) * tl.load(Scale + row)
        else:
            values *= (byte.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    elif GroupScales is not None:
        scale = tl.load(GroupScales + row * SCALES_A_ROW + group, stored, 0)
        if GroupScales.dtype.element_ty == tl.uint8:
            scale = _from_e4m3(scale)
        values = tl.minimum(tl.maximum(values * scale, -127.0), 127.0) + ROUNDER - ROUNDER
    tl.store(Out + row * WIDTH + column, values.to(Out.dtype.element_ty), column < WIDTH)


settle_cache_keys(globals())
