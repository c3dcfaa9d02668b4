"""GGUF's blocks, unpacked in one launch. `twin` has the same formulas."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shared.kernels.cache_keys import settle_cache_keys
from shared.kernels.unpack import comfy_kernel
from shared.kernels.unpack.comfy_twin import ComfyMatrix
from shared.kernels.unpack.types import BY_BYTES, GROUP

GROUPS_AT_ONCE = 256


def unpack(packed: Tensor | ComfyMatrix, dtype: torch.dtype) -> Tensor:
    """A packed matrix as real values in `dtype`."""
    if isinstance(packed, ComfyMatrix):
        return comfy_kernel.unpack(packed, dtype)
    packing = BY_BYTES[packed.shape[2]]
    out = packed.new_empty(len(packed), packed.shape[1] * packing.values, dtype=dtype)
    groups = out.numel() // GROUP
    unpack_groups[(triton.cdiv(groups, GROUPS_AT_ONCE),)](
        packed, out, groups, packing.name, packing.values // GROUP, packing.bytes, GROUP, GROUPS_AT_ONCE
    )
    return out


@triton.jit
def _bits(At, shift, WIDTH: tl.constexpr):
    """`WIDTH` bits of the byte at `At`, from bit `shift` up."""
    return (tl.load(At).to(tl.int32) >> shift) & ((1 << WIDTH) - 1)


@triton.jit
def _signed(At):
    return tl.load(At).to(tl.int8, bitcast=True).to(tl.float32)


@triton.jit
def _half(At):
    return tl.load(At.to(tl.pointer_type(tl.float16))).to(tl.float32)


@triton.jit
def unpack_groups(
    Packed, Out, groups,
    TYPE: tl.constexpr, PER_BLOCK: tl.constexpr, BYTES: tl.constexpr, GROUP: tl.constexpr, AT_ONCE: tl.constexpr,
):  # fmt: skip
    """Unpacks groups of 16 values. `B` points at a group's block, `j` is its place there, and `c` a value's in it."""
    group = tl.program_id(0) * AT_ONCE + tl.arange(0, AT_ONCE)[:, None]
    c = tl.arange(0, GROUP)[None, :]
    j = group % PER_BLOCK
    B = Packed + (tl.minimum(group, groups - 1) // PER_BLOCK).to(tl.int64) * BYTES
    pair = j % 2 * 16 + c
    quarter = j // 2 % 4 * 2
    if TYPE == "Q8_0":
        values = _half(B) * _signed(B + 2 + pair)
    elif TYPE == "Q4_0":
        values = _half(B) * (_bits(B + 2 + c, 4 * j, 4) - 8)
    elif TYPE == "Q4_1":
        values = _half(B) * _bits(B + 4 + c, 4 * j, 4) + _half(B + 2)
    elif TYPE == "Q5_0":
        values = _half(B) * ((_bits(B + 6 + c, 4 * j, 4) | _bits(B + 2 + 2 * j + c // 8, c % 8, 1) << 4) - 16)
    elif TYPE == "Q5_1":
        q = _bits(B + 8 + c, 4 * j, 4) | _bits(B + 4 + 2 * j + c // 8, c % 8, 1) << 4
        values = _half(B) * q + _half(B + 2)
    elif TYPE == "Q2_K":
        q = _bits(B + 16 + j // 8 * 32 + pair, quarter, 2)
        values = _half(B + 80) * _bits(B + j, 0, 4) * q - _half(B + 82) * _bits(B + j, 4, 4)
    elif TYPE == "Q3_K":
        scale = _bits(B + 96 + j % 8, j // 8 * 4, 4) | _bits(B + 104 + j % 4, j // 4 * 2, 2) << 4
        q = _bits(B + 32 + j // 8 * 32 + pair, quarter, 2) | _bits(B + pair, j // 2, 1) << 2
        values = _half(B + 108) * (scale - 32) * (q - 4)
    elif TYPE == "Q6_K":
        q = _bits(B + j // 8 * 64 + j % 4 * 16 + c, j // 4 % 2 * 4, 4)
        q |= _bits(B + 128 + j // 8 * 32 + pair, quarter, 2) << 4
        values = _half(B + 208) * _signed(B + 192 + j) * (q - 32)
    else:
        K = B + j // 2 % 4
        scale = tl.where(j < 8, _bits(K + 4, 0, 6), _bits(K + 12, 0, 4) | _bits(K + 4, 6, 2) << 4)
        offset = tl.where(j < 8, _bits(K + 8, 0, 6), _bits(K + 12, 4, 4) | _bits(K + 8, 6, 2) << 4)
        q = _bits(B + (BYTES - 128) + j // 4 * 32 + pair, j // 2 % 2 * 4, 4)
        if TYPE == "Q5_K":
            q |= _bits(B + 16 + pair, j // 2, 1) << 4
        values = _half(B) * scale * q - _half(B + 2) * offset
    tl.store(Out + group.to(tl.int64) * GROUP + c, values.to(Out.dtype.element_ty), group < groups)


settle_cache_keys(globals())
