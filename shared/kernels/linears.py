"""The three ways to multiply 8-bit rows on a card, and the launch of a LoRA's branch after them."""

import sys

import torch
import triton
from torch import Tensor
from torch.nn import functional as F

from shared.kernels import matmul
from shared.kernels.plain import LowRank, Rows
from shared.kernels.target import Capability, MatmulShape

TILE = 64, 128  # rows and columns, for the memory-bound kernels
ROWS_OF_SUMS = 1024  # rows per `torch._int_mm` call, which keeps its INT32 result within the plan's workspace
INT_MM_MULTIPLE = 32  # of every dimension, on RTX 20


def with_triton(
    x: Rows, weight: Rows, bias: Tensor | None, out: Tensor, lora: LowRank | None, shape: MatmulShape
) -> None:
    """Our own kernel, for INT8 and FP8. It adds a LoRA's branch without a second trip through memory."""
    rows, inputs = x.data.shape
    outputs = len(weight.data)
    columns = min(shape.columns, max(triton.next_power_of_2(outputs), 64))  # a LoRA's down matrix is narrow
    narrow, up = lora or (None, None)
    matmul.scaled_matmul[(triton.cdiv(rows, shape.rows) * triton.cdiv(outputs, columns),)](
        x.data, x.scale, weight.data, weight.scale, bias, narrow, up, out, rows, outputs, inputs,
        0 if up is None else up.shape[1], shape.rows, columns, shape.depth,
        num_warps=shape.warps, num_stages=shape.stages,
    )  # fmt: skip


def scaled_mm_is_sound(capability: Capability, weight: Rows) -> bool:
    """Whether PyTorch's FP8 matmul with row scales may run. Its Windows builds lack it, and it can hang an RTX 40."""
    aligned = all(size % 16 == 0 for size in weight.data.shape)
    return aligned and capability[0] in (9, 10) and sys.platform == "linux"


def with_scaled_mm(x: Rows, weight: Rows, bias: Tensor | None, out: Tensor) -> None:
    """PyTorch's FP8 matmul, the fastest on Hopper."""
    assert x.scale is not None and weight.scale is not None
    torch._scaled_mm(
        x.data, weight.data.t(), x.scale, weight.scale.t(), bias, None, out.dtype, use_fast_accum=True, out=out
    )


def with_int_mm(x: Rows, weight: Rows, bias: Tensor | None, out: Tensor) -> None:
    """PyTorch's INT8 matmul, for RTX 20, whose matrix unit Triton does not use."""
    assert x.scale is not None
    matrix = _padded(weight.data).t()
    for data, scale, result in zip(*(whole.split(ROWS_OF_SUMS) for whole in (x.data, x.scale, out)), strict=True):
        sums = torch._int_mm(_padded(data), matrix)
        matmul.scale_sums[_tiles(result)](sums, scale, weight.scale, bias, result, *result.shape, sums.shape[1], *TILE)
        del sums


def add_low_rank(out: Tensor, lora: LowRank) -> None:
    """Adds a LoRA's branch to `out`."""
    matmul.add_low_rank[_tiles(out)](out, *lora, *out.shape, lora.up.shape[1], *TILE, num_stages=1)


def _tiles(out: Tensor) -> tuple[int]:
    """The launch grid: one program for each `TILE` of `out`."""
    return (triton.cdiv(out.shape[0], TILE[0]) * triton.cdiv(out.shape[1], TILE[1]),)


def _padded(matrix: Tensor) -> Tensor:
    """`matrix` with zeros added, up to the multiples that `torch._int_mm` needs."""
    rows, columns = (-size % INT_MM_MULTIPLE for size in matrix.shape)
    return F.pad(matrix, (0, columns, 0, rows)) if rows or columns else matrix
