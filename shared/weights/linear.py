"""Layers built from named tensors. They copy nothing, so a layer can stand on a streaming slot's memory."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from shared.kernels.plain import LARGEST, Encoding, Kernels, Rows, quantise
from shared.kernels.rotation import UNROTATED
from shared.weights.checkpoint import is_packed, is_scale, real_value, scale_name

Weights = Mapping[str, Tensor]


def within(weights: Weights, module: str) -> dict[str, Tensor]:
    return {name[len(module) + 1 :]: tensor for name, tensor in weights.items() if name.startswith(f"{module}.")}


def frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


def optional(weights: Weights, name: str) -> nn.Parameter | None:
    return frozen(weights[name]) if name in weights else None


class Affine(nn.Module):
    """A weight and perhaps a bias, for a kernel to apply."""

    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.weight, self.bias = frozen(weights["weight"]), optional(weights, "bias")


class Dense(Affine):
    """A layer that runs too seldom to deserve converted weights: they follow the input's device and type.

    A scale and a LoRA are merged into that passing copy, so a large layer can stay in its file.
    """

    def __init__(self, weights: Weights) -> None:
        super().__init__(weights)
        self.scale, self.lora_down, self.lora_up = (optional(weights, n) for n in ("scale", "lora_down", "lora_up"))

    def forward(self, x: Tensor) -> Tensor:
        assert self.bias is not None
        weight = self.weight.to(x.device).flatten(1)
        if self.scale is not None or self.lora_up is not None:
            weight = weight.to(torch.float32, copy=True)
        if self.scale is not None:
            weight.mul_(self.scale.to(weight))
        if self.lora_up is not None and self.lora_down is not None:
            weight.addmm_(self.lora_up.to(weight), self.lora_down.to(weight))
        return F.linear(x, weight.to(x.dtype), self.bias.to(x))


class Linear(nn.Module):
    """A block's linear. With a `scale`, weights are 8-bit per output channel and inputs 8-bit per token.

    A packed weight is unpacked at every call, to the type of its `unpacked` marker. LoRAs run as a low-rank branch
    beside the weight, which therefore never changes and cannot round them away.
    """

    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.weight, self.bias = frozen(weights["weight"]), frozen(weights["bias"])
        self.scale, self.lora_scale = optional(weights, "scale"), optional(weights, "lora_scale")
        self.lora_down, self.lora_up = optional(weights, "lora_down"), optional(weights, "lora_up")
        self._unpacked = weights["unpacked"].dtype if "unpacked" in weights else None
        self._rotation = len(weights["rotation"]) if "rotation" in weights else UNROTATED

    @property
    def takes(self) -> Encoding:
        return Encoding(self._unpacked or self.weight.dtype, self._rotation)

    @property
    def gives(self) -> torch.dtype:
        return self.bias.dtype

    def forward(self, x: Rows, kernels: Kernels, out: Tensor | None = None) -> Tensor:
        if out is None:
            out = self.bias.new_empty(len(x.data), len(self.bias))
        weight = Rows(self.weight, self.scale, self._rotation)
        if self._unpacked:
            weight = kernels.quantise(kernels.unpack(self.weight, self.gives), self.takes)
        _multiply(x, weight, self.bias, out, kernels)
        if self.lora_up is not None and self.lora_down is not None:
            narrow = out.new_empty(len(out), len(self.lora_down))
            _multiply(x, Rows(self.lora_down, self.lora_scale, self._rotation), None, narrow, kernels)
            kernels.add_low_rank(out, narrow, self.lora_up)
        return out


def _multiply(x: Rows, weight: Rows, bias: Tensor | None, out: Tensor, kernels: Kernels) -> None:
    if weight.scale is not None:
        kernels.scaled_matmul(x, weight, bias, out)
    elif bias is None:
        torch.mm(x.data, weight.data.t(), out=out)
    else:
        torch.addmm(bias, x.data, weight.data.t(), out=out)


def convert_block(
    weights: Weights, linears: torch.dtype, compute: torch.dtype, device: torch.device
) -> dict[str, Tensor]:
    """One block as it runs: matrices in `linears` unless packed, their biases in `compute`, the rest in fp32."""
    converted = {}
    for name, stored in weights.items():
        if is_scale(name):
            continue
        if not _is_matrix(stored):
            in_linear = _is_matrix(weights.get(f"{name.rpartition('.')[0]}.weight", stored))
            converted[name] = stored.to(device).to(compute if in_linear else torch.float32)
        elif kept := _kept(weights, name, linears):
            converted |= {part: tensor.to(device).contiguous() for part, tensor in kept.items()}
        else:
            wide = stored.dtype if stored.itemsize > 1 and scale_name(name) not in weights else torch.float32
            converted[name], scale, _ = quantise(real_value(weights, name, device, wide), linears)
            if scale is not None:
                converted[scale_name(name)] = scale
    return converted


def as_stored(weights: Weights, linears: torch.dtype) -> dict[str, Tensor] | None:
    """The block with no matrix copied, if plain casts turn that into what `convert_block` gives."""
    tensors = dict(weights)
    for name, stored in weights.items():
        if _is_matrix(stored) and not is_scale(name):
            if kept := _kept(weights, name, linears):
                tensors |= kept
            elif linears in LARGEST or scale_name(name) in weights:
                return None
    return tensors


def _is_matrix(tensor: Tensor) -> bool:
    return tensor.ndim == 2 or is_packed(tensor)


def _kept(weights: Weights, name: str, linears: torch.dtype) -> dict[str, Tensor]:
    """A packed matrix, or one in the 8-bit type asked for, with what `Linear` needs beside it."""
    stored = weights[name]
    if is_packed(stored):
        return {name: stored, name.removesuffix("weight") + "unpacked": torch.zeros(1, dtype=linears)}
    if stored.dtype == linears and linears in LARGEST:
        return {name: stored, scale_name(name): weights.get(scale_name(name), torch.ones(len(stored), 1))}
    return {}
