"""Layers built from named tensors. They copy nothing, so a layer can stand on a streaming slot's memory."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from shared.kernels.plain import Encoding, Kernels, LowRank, Rows
from shared.weights.stored import TENSORS, StoredWeight, moved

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


class StoredLayer(Affine):
    """A weight with its companions, and a LoRA's two matrices. All are parameters, so they move with the layer."""

    scale: nn.Parameter | None

    def __init__(self, weights: Weights) -> None:
        super().__init__(weights)
        for leaf in TENSORS:
            self.register_parameter(leaf, optional(weights, leaf))
        self.lora_down, self.lora_up = optional(weights, "lora_down"), optional(weights, "lora_up")
        stored = StoredWeight.of(weights, "weight")
        self.shape, self._rotation, self._packing = stored.shape, stored.rotation, stored.packing

    @property
    def stored(self) -> StoredWeight:
        tensors = (getattr(self, leaf) for leaf in TENSORS)
        return StoredWeight(self.weight, self.shape, self._rotation, self._packing, *tensors)


class Dense(StoredLayer):
    """A layer that runs too seldom to deserve converted weights: they follow the input's device and type.

    The weight is dequantised and a LoRA is merged in that passing copy, so a large layer can stay in its file.
    """

    def forward(self, x: Tensor) -> Tensor:
        assert self.bias is not None
        stored = self.stored.to(x.device)
        if self.lora_up is None or self.lora_down is None:
            weight = stored.real(x.dtype).flatten(1)
        else:
            weight = stored.real(torch.float32)
            weight = (weight.clone() if weight.data_ptr() == self.weight.data_ptr() else weight).flatten(1)
            weight.addmm_(self.lora_up.to(weight), self.lora_down.to(weight))
        del stored
        return F.linear(x, weight.to(x.dtype), moved(self.bias, x.device).to(x.dtype))


class Linear(StoredLayer):
    """A block's linear. With a `scale`, weights are 8-bit per output channel and inputs 8-bit per token.

    A packed weight is unpacked at every call. Its `unpacked` marker has the type to unpack to, and its length is the
    rotation. LoRAs run as a low-rank branch beside the weight, which therefore never changes and cannot round them
    away.
    """

    bias: nn.Parameter

    def __init__(self, weights: Weights) -> None:
        super().__init__(weights)
        self.lora_scale = optional(weights, "lora_scale")
        unpacked = weights.get("unpacked")
        self._unpacked = None if unpacked is None else Encoding(unpacked.dtype, len(unpacked))

    @property
    def takes(self) -> Encoding:
        return self._unpacked or Encoding(self.weight.dtype, self._rotation)

    @property
    def gives(self) -> torch.dtype:
        return self.bias.dtype

    def forward(self, x: Rows, kernels: Kernels, out: Tensor | None = None) -> Tensor:
        takes = self.takes
        if x.encoding != takes:  # linears that share an input may differ in rotation, in a file of mixed formats
            x = kernels.quantise(x.float(), takes)
        if out is None:
            out = self.bias.new_empty(len(x.data), len(self.bias))
        weight = self._unpack(kernels) if self._unpacked else Rows(self.weight, self.scale, takes.rotation)
        lora = None
        if self.lora_up is not None and self.lora_down is not None:
            lora = LowRank(out.new_empty(len(out), len(self.lora_down)), self.lora_up)
            _multiply(x, Rows(self.lora_down, self.lora_scale, takes.rotation), None, lora.narrow, kernels)
        _multiply(x, weight, self.bias, out, kernels, lora)
        return out

    def _unpack(self, kernels: Kernels) -> Rows:
        stored = self.stored
        if stored.encoding == self.takes:
            return stored.unpacked(self.gives, kernels)
        return kernels.quantise(stored.real(self.gives, kernels), self.takes)


def _multiply(
    x: Rows, weight: Rows, bias: Tensor | None, out: Tensor, kernels: Kernels, lora: LowRank | None = None
) -> None:
    if weight.scale is not None:
        kernels.scaled_matmul(x, weight, bias, out, lora)
        return
    if bias is None:
        torch.mm(x.data, weight.data.t(), out=out)
    else:
        torch.addmm(bias, x.data, weight.data.t(), out=out)
    if lora is not None:
        kernels.add_low_rank(out, *lora)
