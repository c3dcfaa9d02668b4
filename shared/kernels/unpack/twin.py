"""GGUF's blocks, unpacked in plain PyTorch: the CPU path, and the reference for `kernel`."""

import torch
from torch import Tensor

from shared.kernels.unpack import comfy_twin
from shared.kernels.unpack.comfy_twin import ComfyMatrix
from shared.kernels.unpack.types import BY_BYTES, GROUP, Packing

PIECE = 2**23  # values at a time, which bounds the fp32 temporaries


def unpack(packed: Tensor | ComfyMatrix, dtype: torch.dtype) -> Tensor:
    """A packed matrix as real values in `dtype`."""
    if isinstance(packed, ComfyMatrix):
        return comfy_twin.unpack(packed, dtype)
    packing = BY_BYTES[packed.shape[2]]
    out = packed.new_empty(len(packed), packed.shape[1] * packing.values, dtype=dtype)
    blocks = packed.reshape(-1, packing.bytes)
    values = out.view(-1, packing.values // GROUP, GROUP)
    at_once = PIECE // packing.values
    for source, target in zip(blocks.split(at_once), values.split(at_once), strict=True):
        target.copy_(_values(source, packing))
    return out


def _values(blocks: Tensor, packing: Packing) -> Tensor:
    """The values of some blocks, [blocks, groups, GROUP]. `j` counts a block's groups and `c` a group's values."""
    j = torch.arange(packing.values // GROUP, device=blocks.device)[:, None]
    c = torch.arange(GROUP, device=blocks.device)[None]

    def bits(at: Tensor, shift: Tensor | int = 0, width: int = 8) -> Tensor:
        return blocks[:, at] >> (shift if isinstance(shift, int) else shift.byte()) & 2**width - 1

    def half(at: int) -> Tensor:
        return blocks[:, at : at + 2].clone(memory_format=torch.contiguous_format).view(torch.float16).float()[:, None]

    pair = j % 2 * 16 + c
    quarter = j // 2 % 4 * 2
    match packing.name:
        case "Q8_0":
            return half(0) * bits(2 + pair).view(torch.int8)
        case "Q4_0":
            return half(0) * (bits(2 + c, 4 * j, 4).float() - 8)
        case "Q4_1":
            return half(0) * bits(4 + c, 4 * j, 4) + half(2)
        case "Q5_0":
            return half(0) * ((bits(6 + c, 4 * j, 4) | bits(2 + 2 * j + c // 8, c % 8, 1) << 4).float() - 16)
        case "Q5_1":
            return half(0) * (bits(8 + c, 4 * j, 4) | bits(4 + 2 * j + c // 8, c % 8, 1) << 4) + half(2)
        case "Q2_K":
            return half(80) * bits(j, 0, 4) * bits(16 + j // 8 * 32 + pair, quarter, 2) - half(82) * bits(j, 4, 4)
        case "Q3_K":
            scale = bits(96 + j % 8, j // 8 * 4, 4) | bits(104 + j % 4, j // 4 * 2, 2) << 4
            q = bits(32 + j // 8 * 32 + pair, quarter, 2) | bits(pair, j // 2, 1) << 2
            return half(108) * (scale.float() - 32) * (q.float() - 4)
        case "Q6_K":
            q = bits(j // 8 * 64 + j % 4 * 16 + c, j // 4 % 2 * 4, 4) | bits(128 + j // 8 * 32 + pair, quarter, 2) << 4
            return half(208) * bits(192 + j).view(torch.int8) * (q.float() - 32)
    # Q4_K and Q5_K: eight 6-bit scales and as many offsets, the later four split over two bytes.
    k = j // 2 % 4
    scale = torch.where(j < 8, bits(4 + k, 0, 6), bits(12 + k, 0, 4) | bits(4 + k, 6, 2) << 4)
    offset = torch.where(j < 8, bits(8 + k, 0, 6), bits(12 + k, 4, 4) | bits(8 + k, 6, 2) << 4)
    q = bits(packing.bytes - 128 + j // 4 * 32 + pair, j // 2 % 2 * 4, 4)
    if packing.name == "Q5_K":
        q |= bits(16 + pair, j // 2, 1) << 4
    return half(0) * scale * q - half(2) * offset
