"""The operations of a transformer block in plain PyTorch: the CPU path, and the reference for `fused`."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from shared.kernels.unpack import twin

FP8 = torch.float8_e4m3fn
LARGEST = {FP8: 448.0, torch.int8: 127.0}  # of the 8-bit types
SMALLEST_PEAK = 1e-30  # keeps the scale of an all-zero row above zero
EPSILON = 1e-6


class Rows(NamedTuple):
    """A matrix whose real values are `data * scale`. Only 8-bit data has a scale: [rows, 1], fp32."""

    data: Tensor
    scale: Tensor | None = None

    def float(self) -> Tensor:
        return self.data.float() if self.scale is None else self.data.float() * self.scale


def quantise(x: Tensor, dtype: torch.dtype) -> Rows:
    if dtype not in LARGEST:
        return Rows(x.to(dtype))
    scale = x.abs().amax(-1, keepdim=True).float().clamp_(min=SMALLEST_PEAK) / LARGEST[dtype]
    scaled = x / scale
    return Rows((scaled.round_() if dtype == torch.int8 else scaled).to(dtype), scale)


def _per_token(table: Tensor, groups: Tensor | None) -> Tensor:
    return table if groups is None or len(table) == 1 else table[groups]


class Kernels:
    """Activations are [tokens, width] and the residual `x` is fp32.

    `weight`, `bias` and `gate` are tables of one row, or of several with `groups` naming each token's row.
    """

    def add(self, x: Tensor, branch: Tensor, gate: Tensor | None, groups: Tensor | None) -> None:
        """x += gate * branch."""
        if gate is None:
            x.add_(branch)
        else:
            x.addcmul_(branch, _per_token(gate, groups))

    def norm(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        groups: Tensor | None,
        dtype: torch.dtype,
        branch: Tensor | None = None,
        gate: Tensor | None = None,
    ) -> Rows:
        """Adds the pending branch to `x`, then returns its layer norm as the next linear's input."""
        if branch is not None:
            self.add(x, branch, gate, groups)
        normed = F.layer_norm(x, x.shape[-1:], eps=EPSILON)
        return quantise(normed.mul_(_per_token(weight, groups)).add_(_per_token(bias, groups)), dtype)

    def rms_rope(self, x: Tensor, weight: Tensor, rope: Tensor | None) -> Tensor:
        """In place: RMS norm over all heads, then adjacent pairs turn by `rope` [tokens, pairs, (cos, sin)]."""
        normed = F.rms_norm(x.float(), x.shape[-1:], weight.float(), EPSILON)
        if rope is not None:
            pairs = torch.view_as_complex(normed.view(len(x), -1, *rope.shape[1:]))
            pairs.mul_(torch.view_as_complex(rope)[:, None])
        return x.copy_(normed)

    def quantise(self, x: Tensor, dtype: torch.dtype) -> Rows:
        return quantise(x, dtype)

    def gelu(self, x: Tensor, dtype: torch.dtype) -> Rows:
        return quantise(F.gelu(x.float() if dtype in LARGEST else x, approximate="tanh"), dtype)

    def scaled_matmul(self, x: Rows, weight: Rows, bias: Tensor | None, out: Tensor) -> Tensor:
        """out = x @ weight.T + bias, both 8-bit."""
        return out.copy_(F.linear(x.float(), weight.float(), None if bias is None else bias.float()))

    def add_low_rank(self, out: Tensor, narrow: Tensor, up: Tensor) -> None:
        out.addmm_(narrow, up.t())

    def rms_silu(self, x: Tensor, weight: Tensor) -> Tensor:
        """SiLU of the RMS norm over the last axis, for the narrow rows of a VAE."""
        return F.silu(F.rms_norm(x.float(), x.shape[-1:], weight.float(), SMALLEST_PEAK), inplace=True).to(x.dtype)

    def unpack(self, packed: Tensor, dtype: torch.dtype) -> Tensor:
        """A matrix from its GGUF blocks."""
        return twin.unpack(packed, dtype)
