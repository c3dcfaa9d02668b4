"""ComfyUI's packed formats, unpacked in plain PyTorch: the CPU path, and the reference for `comfy_kernel`."""

from typing import NamedTuple

import torch
from torch import Tensor

from shared.kernels.unpack.types import ComfyPacking

PIECE = 2**22  # values at a time, which bounds the temporaries


class ComfyMatrix(NamedTuple):
    """A matrix in one of `COMFY_PACKINGS`. FP8 numbers are held as bytes, since not every device has the type."""

    packing: ComfyPacking
    shape: tuple[int, ...]  # without the padding
    codes: Tensor  # uint8 [padded rows, bytes]
    scale: Tensor | None  # fp32 [rows, 1]
    group_scales: Tensor | None  # one for each `group` inputs of a row
    codebook: Tensor | None  # fp32 [16]

    @property
    def group(self) -> int:
        """How many neighbouring inputs share a scale."""
        if self.packing.is_int8 and self.group_scales is not None:
            return self.shape[1] // self.group_scales.shape[1]
        return 32 if self.packing.name == "mxfp8" else 16

    def new_output(self, dtype: torch.dtype) -> Tensor:
        return self.codes.new_empty(self.shape, dtype=torch.int8 if self.packing.is_int8 else dtype)


def unpack(matrix: ComfyMatrix, dtype: torch.dtype) -> Tensor:
    """The values in `dtype`. A format that `is_int8` gives INT8 instead, still rotated and without its row scales."""
    out = matrix.new_output(dtype)
    step = max(PIECE // matrix.shape[1], 1)
    for rows, target in zip(torch.arange(len(out), device=out.device).split(step), out.split(step), strict=True):
        target.copy_(unpack_rows(matrix, rows))
    return out


def unpack_rows(matrix: ComfyMatrix, rows: Tensor) -> Tensor:
    """Those rows of what `unpack` gives, in fp32."""
    levels = _levels(matrix, matrix.codes[rows])
    if matrix.group_scales is None:
        return levels
    groups = levels.unflatten(1, (-1, matrix.group))
    if matrix.packing.is_int8:
        scales = matrix.group_scales[rows]
        scales = scales if scales.is_floating_point() else _from_e4m3(scales)
        return (groups * scales[..., None]).flatten(1).round_().clamp_(-127, 127)
    stored = matrix.group_scales.flatten()[scale_offsets(rows, groups.shape[1], matrix.group_scales.shape[1])]
    scales = _from_e4m3(stored) if matrix.packing.name == "nvfp4" else (stored.int() << 23).view(torch.float32)
    if matrix.scale is not None:
        scales = scales * matrix.scale[rows]
    return (groups * scales[..., None]).flatten(1)[:, : matrix.shape[1]]


def _levels(matrix: ComfyMatrix, stored: Tensor) -> Tensor:
    """What each code stands for before any scale."""
    name = matrix.packing.name
    half = matrix.shape[1] // 2
    if name == "mxfp8":
        return _from_e4m3(stored)
    if name == "nvfp4":
        return _from_e2m1(_fields(stored, 4, (4, 0)))
    codes = _fields(stored[:, :half], 4, (0, 4))
    if name == "convrot_w4a4":
        return (codes ^ 8).float() - 8  # two's complement
    if name == "w6a8_int8":
        return (codes | _fields(stored[:, half:], 2, (0, 2, 4, 6)) << 4).float() - 32
    return codes.float() - 8 if matrix.codebook is None else matrix.codebook[codes.int()]


def _fields(stored: Tensor, width: int, shifts: tuple[int, ...]) -> Tensor:
    """Each byte split into fields of `width` bits, in the order of `shifts`."""
    return torch.stack([stored >> shift & 2**width - 1 for shift in shifts], -1).flatten(1)


def scale_offsets(rows: Tensor, groups: int, stored_groups: int) -> Tensor:
    """Where these rows' scales lie. They are in tiles of 128 rows by 4 groups, as Blackwell's matrix unit reads."""
    row = rows[:, None]
    group = torch.arange(groups, device=rows.device)
    tile = row // 128 * (stored_groups // 4) + group // 4
    return 512 * tile + 16 * (row % 32) + 4 * (row % 128 // 32) + group % 4


def _from_e4m3(stored: Tensor) -> Tensor:
    """The values of FP8 bytes. Their bits move into an fp16, whose exponent has a bias that is larger by 8."""
    bits = stored.short()
    values = ((bits & 0x7F) << 7 | (bits & 0x80) << 8).view(torch.float16).float() * 2**8
    return values.masked_fill_(bits & 0x7F == 0x7F, torch.nan)


def _from_e2m1(codes: Tensor) -> Tensor:
    """As `_from_e4m3`, with a bias that is larger by 14."""
    bits = codes.short()
    return ((bits & 7) << 9 | (bits & 8) << 12).view(torch.float16).float() * 2**14
