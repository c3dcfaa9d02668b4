"""Layers built from named tensors. They copy nothing, so a layer can run on a streaming slot's memory."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from shared.kernels.plain import Encoding, Kernels, LowRank, Rows
from shared.weights.lycoris import Branch, branches_of
from shared.weights.stored import TENSORS, StoredWeight, moved

Weights = Mapping[str, Tensor]


def within(weights: Weights, module: str) -> dict[str, Tensor]:
    """The tensors of one submodule, without its prefix."""
    prefix = f"{module}."
    return {name.removeprefix(prefix): tensor for name, tensor in weights.items() if name.startswith(prefix)}


def frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


def optional(weights: Weights, name: str) -> nn.Parameter | None:
    return frozen(weights[name]) if name in weights else None


class Affine(nn.Module):
    """Holds a weight and an optional bias. It has no `forward`: a kernel applies them."""

    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.weight = frozen(weights["weight"])
        self.bias = optional(weights, "bias")


class StoredLayer(Affine):
    """Holds a weight, its companions and its adapters' matrices. All are parameters, so they move with the layer."""

    scale: nn.Parameter | None

    def __init__(self, weights: Weights) -> None:
        super().__init__(weights)
        for leaf in TENSORS:
            self.register_parameter(leaf, optional(weights, leaf))
        self.lora_down = optional(weights, "lora_down")
        self.lora_up = optional(weights, "lora_up")
        self.branches: Iterable[Branch] = nn.ModuleList(branches_of(weights))  # type: ignore[assignment]
        stored = StoredWeight.of(weights, "weight")
        self.shape = stored.shape
        self._rotation = stored.rotation
        self._packing = stored.packing

    @property
    def stored(self) -> StoredWeight:
        tensors = (getattr(self, leaf) for leaf in TENSORS)
        return StoredWeight(self.weight, self.shape, self._rotation, self._packing, *tensors)


class Dense(StoredLayer):
    """A linear layer that runs rarely, such as an embedding's, and so keeps its weights as they are stored.

    Each call makes a temporary copy on the input's device and in its dtype, dequantised and with any LoRA merged. A
    large layer can therefore stay in its file.
    """

    def forward(self, x: Tensor) -> Tensor:
        assert self.bias is not None
        stored = self.stored.to(x.device)
        if self.lora_up is None and not self.branches:
            weight = stored.real(x.dtype).flatten(1)
        else:
            weight = stored.real(torch.float32)
            if weight.data_ptr() == self.weight.data_ptr():  # the merge must not change the stored weight
                weight = weight.clone()
            weight = weight.flatten(1)
            if self.lora_up is not None and self.lora_down is not None:
                weight.addmm_(self.lora_up.to(weight), self.lora_down.to(weight))
            for branch in self.branches:
                branch.add_to_weight(weight)
        del stored
        return F.linear(x, weight.to(x.dtype), moved(self.bias, x.device).to(x.dtype))


class Linear(StoredLayer):
    """A block's linear layer. With a `scale` it is W8A8: weights are scaled per output channel, and inputs per token.

    A packed weight is unpacked at every call. The dtype of its `unpacked` marker is the one to unpack to, and the
    marker's length is the rotation's group size.

    LoRA, LoKr and LoHa adapters run as branches beside the weight. Merged into 8 bits, they could be rounded away.
    """

    bias: nn.Parameter

    def __init__(self, weights: Weights) -> None:
        super().__init__(weights)
        self.lora_scale = optional(weights, "lora_scale")
        unpacked = weights.get("unpacked")
        self._unpacked = None if unpacked is None else Encoding(unpacked.dtype, len(unpacked))

    @property
    def takes(self) -> Encoding:
        """The encoding in which it wants its input."""
        return self._unpacked or Encoding(self.weight.dtype, self._rotation)

    @property
    def gives(self) -> torch.dtype:
        """The dtype of its output."""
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
        del weight, lora  # an unpacked weight is freed before the branches make their temporaries
        for branch in self.branches:
            branch.add_to_output(x, out)
        return out

    def _unpack(self, kernels: Kernels) -> Rows:
        """A temporary copy of the packed weight, in the encoding in which it is multiplied."""
        stored = self.stored
        if stored.encoding == self.takes:
            return stored.unpacked(self.gives, kernels)
        return kernels.quantise(stored.real(self.gives, kernels), self.takes)


def _multiply(
    x: Rows, weight: Rows, bias: Tensor | None, out: Tensor, kernels: Kernels, lora: LowRank | None = None
) -> None:
    """Writes x @ weight.T + bias, plus the LoRA's branch, into `out`."""
    if weight.scale is not None:
        kernels.scaled_matmul(x, weight, bias, out, lora)
        return
    if bias is None:
        torch.mm(x.data, weight.data.t(), out=out)
    else:
        torch.addmm(bias, x.data, weight.data.t(), out=out)
    if lora is not None:
        kernels.add_low_rank(out, *lora)
