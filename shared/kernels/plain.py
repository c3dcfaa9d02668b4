"""The operations of a transformer block in plain PyTorch: the CPU path, and the reference for `fused`."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from shared.kernels.rotation import UNROTATED, rotate
from shared.kernels.unpack import twin
from shared.kernels.unpack.comfy_twin import ComfyMatrix

FP8 = torch.float8_e4m3fn
LARGEST = {FP8: 448.0, torch.int8: 127.0}  # of the 8-bit types
SMALLEST_PEAK = 1e-30  # keeps the scale of an all-zero row above zero
EPSILON = 1e-6


class Encoding(NamedTuple):
    """The dtype and Hadamard rotation of a linear layer's weights and input."""

    dtype: torch.dtype
    rotation: int = UNROTATED  # the size of the groups of channels that are rotated; only INT8 has any


class Rows(NamedTuple):
    """A matrix whose real values are `data * scale`, rotated back. Only 8-bit data has a scale: [rows, 1], fp32."""

    data: Tensor
    scale: Tensor | None = None
    rotation: int = UNROTATED

    @property
    def encoding(self) -> Encoding:
        return Encoding(self.data.dtype, self.rotation)

    def scaled(self) -> Tensor:
        """The values in fp32, still rotated."""
        return self.data.float() if self.scale is None else self.data.float() * self.scale

    def float(self) -> Tensor:
        """The real values, in fp32."""
        return rotate(self.scaled(), self.rotation)


class LowRank(NamedTuple):
    """What LoRAs add to a linear's output: `narrow @ up.T`, where `narrow` is its input times their down matrix."""

    narrow: Tensor
    up: Tensor


class Context(NamedTuple):
    """A few keys and values for cross-attention, [rows, heads, width]. The last row stands for `repeats` rows."""

    k: Tensor
    v: Tensor
    repeats: int = 1


def quantise(x: Tensor, dtype: torch.dtype, rotation: int = UNROTATED) -> Rows:
    """Rounds each row to `dtype`. An 8-bit row is first rotated, and scaled to the type's range."""
    if dtype not in LARGEST:
        return Rows(x.to(dtype))
    x = rotate(x, rotation)
    scale = x.abs().amax(-1, keepdim=True).float().clamp_(min=SMALLEST_PEAK) / LARGEST[dtype]
    scaled = x / scale
    return Rows((scaled.round_() if dtype == torch.int8 else scaled).to(dtype), scale, rotation)


def _per_token(table: Tensor, groups: Tensor | None) -> Tensor:
    """Each token's row of a table, or its only row."""
    return table if groups is None or len(table) == 1 else table[groups]


class Kernels:
    """The operations that blocks and the VAE are made of. `FusedKernels` overrides them with Triton kernels.

    Activations are [tokens, width] and the residual `x` is fp32. `weight`, `bias` and `gate` are tables of one row, or
    of several with `groups` naming each token's row.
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
        encoding: Encoding,
        branch: Tensor | None = None,
        gate: Tensor | None = None,
        rms_epsilon: float | None = None,
    ) -> Rows:
        """Adds the pending branch to `x`, then returns its layer norm as the next linear's input.

        With `rms_epsilon`, it is an RMS norm instead.
        """
        if branch is not None:
            self.add(x, branch, gate, groups)
        width = x.shape[-1:]
        normed = F.rms_norm(x, width, eps=rms_epsilon) if rms_epsilon else F.layer_norm(x, width, eps=EPSILON)
        return quantise(normed.mul_(_per_token(weight, groups)).add_(_per_token(bias, groups)), *encoding)

    def rms_rope(self, x: Tensor, weight: Tensor, rope: Tensor | None) -> Tensor:
        """In place: an RMS norm over all heads, then RoPE by the table `rope`, [tokens, pairs, (cos, sin)]."""
        normed = F.rms_norm(x.float(), x.shape[-1:], weight.float(), EPSILON)
        if rope is not None:
            pairs = torch.view_as_complex(normed.view(len(x), -1, *rope.shape[1:]))
            pairs.mul_(torch.view_as_complex(rope)[:, None])
        return x.copy_(normed)

    def head_rms_rope(self, x: Tensor, weight: Tensor, rope: Tensor, epsilon: float) -> Tensor:
        """In place: an RMS norm of each head, then RoPE by the table `rope`, [tokens, pairs, (cos, sin)].

        Channel c of a head pairs with c + pairs. The channels after those are not turned.
        """
        normed = F.rms_norm(x.view(len(x), -1, len(weight)).float(), weight.shape, weight.float(), epsilon)
        pairs = rope.shape[1]
        cos, sin = rope[:, None].unbind(-1)
        first, second = normed[..., :pairs], normed[..., pairs : 2 * pairs]
        normed[..., : 2 * pairs] = torch.cat((first * cos - second * sin, second * cos + first * sin), -1)
        return x.copy_(normed.flatten(1))

    def attend_contexts(self, q: Tensor, weight: Tensor, contexts: Sequence[Context], encoding: Encoding) -> Rows:
        """The sum of exact attention to each of one or two contexts, from the RMS norm of `q`."""
        normed = self.rms_rope(q.clone(), weight, None).view(1, len(q), *contexts[0].k.shape[1:]).transpose(1, 2)

        def expanded(x: Tensor, repeats: int) -> Tensor:
            """[1, heads, rows, width], with the last row written out `repeats` times."""
            return torch.cat((x, x[-1:].expand(repeats - 1, -1, -1))).transpose(0, 1)[None]

        def attend(k: Tensor, v: Tensor, repeats: int) -> Tensor:
            return F.scaled_dot_product_attention(normed, expanded(k, repeats), expanded(v, repeats))

        out = attend(*contexts[0])
        for context in contexts[1:]:
            out += attend(*context)
        return self.quantise(out.transpose(1, 2).reshape(q.shape), encoding)

    def quantise(self, x: Tensor, encoding: Encoding) -> Rows:
        """`x` as a linear's input."""
        return quantise(x, *encoding)

    def gelu(self, x: Tensor, encoding: Encoding) -> Rows:
        """The tanh GELU of `x`, as a linear's input."""
        return quantise(F.gelu(x.float() if encoding.dtype in LARGEST else x, approximate="tanh"), *encoding)

    def swiglu(self, gate: Tensor, value: Tensor, encoding: Encoding) -> Rows:
        """SiLU of `gate`, times `value`, as a linear's input."""
        return quantise(F.silu(gate.float() if encoding.dtype in LARGEST else gate).mul_(value), *encoding)

    def silu_heads(self, x: Tensor, unit: bool, taps: Tensor | None = None, gains: Tensor | None = None) -> Tensor:
        """SiLU of [frames, rows, heads, width], as [frames, heads, rows, width]. `unit` scales each to length 1.

        `taps` [taps, heads, width] first mixes each frame with its neighbours, with zeros beyond the ends.
        `gains` [frames, rows, heads] multiplies the result.
        """
        mixed = x
        if taps is not None:
            reach = len(taps) // 2
            mixed = x * taps[reach]
            for shift in range(1, reach + 1):
                mixed[shift:].addcmul_(x[:-shift], taps[reach - shift])
                mixed[:-shift].addcmul_(x[shift:], taps[reach + shift])
        out = F.normalize(F.silu(mixed), dim=-1, eps=EPSILON) if unit else F.silu(mixed)
        del mixed
        if gains is not None:
            out *= gains[..., None]
        return out.to(x.dtype).transpose(1, 2).contiguous()

    def gated_head_rms(self, x: Tensor, weight: Tensor, gate: Tensor, encoding: Encoding) -> Rows:
        """An RMS norm of each head, times the sigmoid of `gate`, as a linear's input."""
        normed = F.rms_norm(x.view(len(x), -1, len(weight)).float(), weight.shape, weight.float(), EPSILON)
        return quantise(normed.flatten(1).mul_(gate.sigmoid()), *encoding)

    def scaled_matmul(
        self, x: Rows, weight: Rows, bias: Tensor | None, out: Tensor, lora: LowRank | None = None
    ) -> Tensor:
        """out = x @ weight.T + bias + lora, with x and the weight in the same 8-bit encoding."""
        out.copy_(F.linear(x.scaled(), weight.scaled(), None if bias is None else bias.float()))
        if lora is not None:
            self.add_low_rank(out, *lora)
        return out

    def add_low_rank(self, out: Tensor, narrow: Tensor, up: Tensor) -> None:
        """out += narrow @ up.T."""
        out.addmm_(narrow, up.t())

    def sum_rms_silu(self, terms: Sequence[Tensor], bias: Tensor, weight: Tensor | None, keep: bool) -> Tensor:
        """For the VAE: the sum of up to four terms and a bias and, with a `weight`, SiLU of its RMS norm.

        It may overwrite any term but the last of several. With `keep`, the first term becomes the sum.
        """
        total = terms[0] + bias.float()
        for term in terms[1:]:
            total += term
        if keep:
            terms[0].copy_(total)
        if weight is None:
            return terms[0]
        total = F.silu(F.rms_norm(total, total.shape[-1:], weight.float(), SMALLEST_PEAK), inplace=True)
        return total.to(terms[0].dtype)

    def unpack(self, packed: Tensor | ComfyMatrix, dtype: torch.dtype) -> Tensor:
        """A matrix from its GGUF blocks or its ComfyUI codes. Codes that stand for INT8 give INT8."""
        return twin.unpack(packed, dtype)
