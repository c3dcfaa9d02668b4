"""The quantisation schemes that the attention kernels and their twin share.

Q and K are always INT8. The second product, of the probabilities P and the values V, takes one of two forms:

- INT8, on RTX cards and the A100, where no other type runs at the matrix unit's full rate. P has 255 levels.
- FP8, on Hopper and B200, whose matrix units outrun the exponentials. An FP8 number's byte is nearly eight times its
  logarithm, so the logits are scaled and rounded straight to bytes ("coded"). The matrix unit sums those as they are,
  so each row's weights still add up to one.
"""

import math
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from shared.kernels.plain import FP8, LARGEST
from shared.kernels.target import RTX_30, AttentionShape, Capability, attention_shapes, target_capability

# What each tile's largest probability is scaled to, as a base-2 logarithm.
LOG2_FP8_PEAK = 8.0
LOG2_INT8_PEAK = math.log2(255)
P_OFFSET = 128  # Triton multiplies only signed bytes, so INT8 probabilities are stored this much lower
CODES_PER_OCTAVE = 8.0
PEAK_CODE = 119.54  # 256 is byte 120; between powers of two a byte stands for 4 % more, on average, than it should
SUM_COLUMNS = 16  # the narrowest operand that the matrix unit takes
BLOCK = 64  # queries and keys in a block of the sparse form
LOG2_E = 1.4426950408889634


@dataclass(frozen=True)
class Variant:
    """One build of the kernel. Keys share an INT8 scale within a tile of `keys`."""

    fp8: bool  # of P and V; otherwise they are INT8
    tma: bool  # tiles are loaded by the tensor memory accelerator
    queries: int
    keys: int
    warps: int = 4
    stages: int = 2
    registers: int | None = None
    warpgroups: bool = False  # long unmasked calls take the Gluon kernels for Hopper

    @property
    def value_dtype(self) -> torch.dtype:
        return FP8 if self.fp8 else torch.int8

    @property
    def value_range(self) -> float:
        """What each channel of V is scaled to."""
        return LARGEST[self.value_dtype]

    @property
    def masked(self) -> "Variant":
        """The build for a call with a mask, on the same keys. In INT8, four warps would spill registers over it."""
        return self if self.fp8 else replace(self, queries=128, warps=8)

    @property
    def sparse(self) -> "Variant":
        """The build for block-sparse attention on the same card."""
        return replace(self, queries=BLOCK, keys=BLOCK, warps=4, stages=2)


# With 168 registers, three programs fit on a multiprocessor.
HOPPER = Variant(fp8=True, tma=True, queries=64, keys=128, registers=168, warpgroups=True)
RTX = Variant(False, False, *attention_shapes(RTX_30)[0])


def variant_for(capability: Capability, shape: AttentionShape | None = None) -> Variant:
    """The build for a card. `shape` is one of its `attention_shapes`, or None for the default."""
    major, _ = target_capability(capability)
    if major in (9, 10):
        return replace(HOPPER, warpgroups=major == 9)
    return Variant(False, False, *shape) if shape else RTX


def padded_width(width: int) -> int:
    """The head width that the kernels work in."""
    return 64 if width <= 64 else 128


@cache
def rotation(width: int, device: torch.device) -> Tensor:
    """A Hadamard matrix of ±1. Applied to Q and K it multiplies their products by `width` and spreads outliers.

    The rows' fixed random signs keep an offset common to all channels from piling up in one.
    """
    with torch.inference_mode(False), torch.device("cpu"):
        matrix = torch.ones(1, 1)
        while len(matrix) < width:
            matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
        signs = torch.randint(2, (width, 1), generator=torch.Generator().manual_seed(0)) * 2 - 1
        return (signs * matrix).to(device, torch.float16)


@cache
def spread(device: torch.device) -> Tensor:
    """A constant matrix: the product of P with it has P's row sums, spread over a few columns."""
    with torch.inference_mode(False):
        return torch.full((SUM_COLUMNS, HOPPER.keys), 1 / SUM_COLUMNS, device="cpu").to(torch.float8_e4m3fn).to(device)
