"""The quantisation scheme that the kernels and their twin share.

An FP8 number's byte is nearly eight times its logarithm. So coded probabilities take no exponential: their logits are
scaled and rounded to bytes. The matrix unit then sums them as they are, so each row's weights still add up to one.
"""

from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from shared.kernels.target import AttentionShape, Capability, target_capability

V_RANGE = 448.0  # V is scaled per channel to this, in FP8 and FP16 alike
LOG2_P_RANGE = 8.0  # each tile's largest probability becomes 256
CODES_PER_OCTAVE = 8.0
PEAK_CODE = 119.54  # 256 is byte 120; between powers of two a byte stands for 4 % more, on average, than it should
SUM_COLUMNS = 16  # the narrowest operand that the matrix unit takes
BLOCK = 64  # queries and keys in a block of the sparse form
LOG2_E = 1.4426950408889634


@dataclass(frozen=True)
class Variant:
    """One build of the kernel. Keys share an INT8 scale within a tile of `keys`."""

    fp8: bool
    tma: bool
    queries: int
    keys: int
    warps: int = 4
    stages: int = 2
    registers: int | None = None
    coded: bool = False  # pays where the matrix unit outruns the exponentials
    warpgroups: bool = False  # long unmasked calls take Hopper's own kernels

    @property
    def value_dtype(self) -> torch.dtype:
        return torch.float8_e4m3fn if self.fp8 else torch.float16

    @property
    def sparse(self) -> "Variant":
        return replace(self, queries=BLOCK, keys=BLOCK, warps=4, stages=2)


# With 168 registers, three programs fit on a multiprocessor.
HOPPER = Variant(fp8=True, tma=True, queries=64, keys=128, registers=168, coded=True, warpgroups=True)
ADA = Variant(fp8=True, tma=False, queries=128, keys=64, warps=8, stages=3)
AMPERE = Variant(fp8=False, tma=False, queries=128, keys=64, warps=8, stages=3)


def variant_for(capability: Capability, shape: AttentionShape | None = None) -> Variant:
    """The build for a card. `shape` is one of its `attention_shapes`, or None for the default."""
    capability = target_capability(capability)
    if capability[0] in (9, 10):
        return replace(HOPPER, warpgroups=capability[0] == 9)
    return replace(ADA if capability >= (8, 9) else AMPERE, **(shape._asdict() if shape else {}))


def padded_width(width: int) -> int:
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
    """A product with this shares out each row's sum among a few columns."""
    with torch.inference_mode(False):
        return torch.full((SUM_COLUMNS, HOPPER.keys), 1 / SUM_COLUMNS, device="cpu").to(torch.float8_e4m3fn).to(device)
