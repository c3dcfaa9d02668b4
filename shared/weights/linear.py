"""Layers built from named tensors. They copy nothing, so a layer can stand on a streaming slot's memory."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from shared.kernels.plain import Kernels, Rows, quantise

Weights = Mapping[str, Tensor]


def within(weights: Weights, module: str) -> dict[str, Tensor]:
    return {name[len(module) + 1 :]: tensor for name, tensor in weights.items() if name.startswith(f"{module}.")}


def frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


class Affine(nn.Module):
    """A weight and perhaps a bias, for a kernel to apply."""

    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.weight = frozen(weights["weight"])
        self.bias = frozen(weights["bias"]) if "bias" in weights else None


class Dense(Affine):
    """A layer that runs too seldom to deserve converted weights: they follow the input's device and type."""

    def forward(self, x: Tensor) -> Tensor:
        assert self.bias is not None
        weight = self.weight.to(x.device).flatten(1).to(x.dtype)
        return F.linear(x, weight, self.bias.to(x))


class Linear(nn.Module):
    """A block's linear. With a `scale`, weights are 8-bit per output channel and inputs 8-bit per token."""

    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.weight, self.bias = frozen(weights["weight"]), frozen(weights["bias"])
        self.scale = frozen(weights["scale"]) if "scale" in weights else None

    @property
    def takes(self) -> torch.dtype:
        return self.weight.dtype

    @property
    def gives(self) -> torch.dtype:
        return self.bias.dtype

    def forward(self, x: Rows, kernels: Kernels, out: Tensor | None = None) -> Tensor:
        if out is None:
            out = self.bias.new_empty(len(x.data), len(self.bias))
        if self.scale is None:
            return torch.addmm(self.bias, x.data, self.weight.t(), out=out)
        return kernels.scaled_matmul(x, Rows(self.weight, self.scale), self.bias, out)


def convert_block(
    weights: Weights, linears: torch.dtype, compute: torch.dtype, device: torch.device
) -> dict[str, Tensor]:
    """One block as it runs: matrices in `linears`, their biases in `compute`, norms and tables in fp32."""
    converted = {}
    for name, stored in weights.items():
        module, tensor = name.rpartition(".")[0], stored.to(device)
        if tensor.ndim == 2:
            converted[name], scale = quantise(tensor, linears)
            if scale is not None:
                converted[f"{module}.scale"] = scale
        else:
            in_linear = weights.get(f"{module}.weight", tensor).ndim == 2
            converted[name] = tensor.to(compute if in_linear else torch.float32)
    return converted
