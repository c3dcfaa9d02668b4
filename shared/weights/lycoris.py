"""Applies LoKr and LoHa adapters, whose change to a matrix is not one low-rank product.

Each runs as a branch of its own beside a layer, in plain PyTorch with static shapes, so a CUDA graph can record it.
Only the small factors are stored. `lora_shapes.py` counts their memory, and a change here needs one there.
"""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from shared.kernels.plain import Rows
from shared.kernels.rotation import rotate
from shared.weights.lora_shapes import PIECE, loha_runs_as_low_rank


class Branch(nn.Module):
    """One adapter's change to one matrix. It holds its factors without copying them."""

    def __init__(self, factors: Mapping[str, Tensor]) -> None:
        super().__init__()
        for name, tensor in factors.items():
            self.register_parameter(name, nn.Parameter(tensor, requires_grad=False))

    def add_to_output(self, x: Rows, out: Tensor) -> None:
        """out += x @ change.T."""
        raise NotImplementedError

    def add_to_weight(self, weight: Tensor) -> None:
        """weight += change, with no temporary of the weight's size."""
        raise NotImplementedError


class Lokr(Branch):
    """The Kronecker product of `outer` and `inner`. With an `inner_down`, its second factor is `inner @ inner_down`."""

    outer: Tensor
    inner: Tensor
    inner_down: Tensor | None

    def __init__(self, factors: Mapping[str, Tensor]) -> None:
        super().__init__(factors)
        if "inner_down" not in factors:
            self.inner_down = None

    def add_to_output(self, x: Rows, out: Tensor) -> None:
        # With a token's channels laid out as a matrix X, the product is outer @ X @ inner.T.
        output_groups, input_groups = self.outer.shape
        for inputs, outputs in _pieces(x, out):
            grouped = inputs.unflatten(1, (input_groups, -1))
            if self.inner_down is not None:
                grouped = grouped @ self.inner_down.T
            grouped = grouped @ self.inner.T
            outputs.unflatten(1, (output_groups, -1)).baddbmm_(self.outer.expand(len(outputs), -1, -1), grouped)

    def add_to_weight(self, weight: Tensor) -> None:
        outer, inner = self.outer.to(weight), self.inner.to(weight)
        if self.inner_down is not None:
            inner = inner @ self.inner_down.to(weight)
        tiles = weight.view(len(outer), len(inner), outer.shape[1], inner.shape[1])
        tiles.addcmul_(outer[:, None, :, None], inner[None, :, None, :])


class Loha(Branch):
    """The elementwise product of `up1 @ down1` and `up2 @ down2`."""

    up1: Tensor
    down1: Tensor
    up2: Tensor
    down2: Tensor

    def add_to_output(self, x: Rows, out: Tensor) -> None:
        shape = out.shape[1], x.data.shape[1]
        if loha_runs_as_low_rank(len(self.down1) * len(self.down2), shape):
            # The change is itself a low-rank product, with one term for each pair of the two products' terms.
            up = (self.up1[:, :, None] * self.up2[:, None]).flatten(1)
            down = (self.down1[:, None] * self.down2).flatten(0, 1)
            for inputs, outputs in _pieces(x, out):
                outputs.addmm_(inputs @ down.T, up.T)
        else:
            change = out.new_zeros(shape)
            self.add_to_weight(change)
            for inputs, outputs in _pieces(x, out):
                outputs.addmm_(inputs, change.T)

    def add_to_weight(self, weight: Tensor) -> None:
        up1, down1, up2, down2 = (factor.to(weight) for factor in (self.up1, self.down1, self.up2, self.down2))
        step = max(PIECE // weight.shape[1], 1)
        for start in range(0, len(weight), step):
            rows = slice(start, start + step)
            weight[rows].addcmul_(up1[rows] @ down1, up2[rows] @ down2)


_KINDS: dict[str, type[Branch]] = {"lokr": Lokr, "loha": Loha}


def branches_of(weights: Mapping[str, Tensor]) -> list[Branch]:
    """The branches among a layer's tensors. A factor is named by kind, number and part, as in `lokr.0.outer`."""
    factors: dict[tuple[str, str], dict[str, Tensor]] = {}
    for name, tensor in weights.items():
        if name.partition(".")[0] in _KINDS:
            kind, number, part = name.split(".")
            factors.setdefault((kind, number), {})[part] = tensor
    return [_KINDS[kind](factors[kind, number]) for kind, number in sorted(factors)]


def _pieces(x: Rows, out: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """The input's real values in the output's dtype, and the output, a few tokens at a time to bound temporaries."""
    step = max(PIECE // max(x.data.shape[1], out.shape[1]), 1)
    for start in range(0, len(out), step):
        rows = slice(start, start + step)
        inputs = x.data[rows]
        if x.scale is not None:
            inputs = rotate(inputs.to(torch.float32).mul_(x.scale[rows]), x.rotation)
        yield inputs.to(out.dtype), out[rows]
