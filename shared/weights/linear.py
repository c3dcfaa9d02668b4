"""Layers built from named tensors. They copy nothing, so a layer can stand on a streaming slot's memory."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from shared.kernels.plain import Encoding, Kernels, Rows
from shared.kernels.rotation import UNROTATED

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
