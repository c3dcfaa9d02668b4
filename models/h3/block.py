"""H3's transformer block: attention and a feed-forward layer, each modulated by its row's timestep and modality.

A block is a function of its weights and its inputs, with static shapes and no host sync. Only K and V need every row,
so everything else runs chunk by chunk.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from models.h3.attention import Attention, SparseLayer
from models.h3.config import EPSILON
from models.h3.vdn import HybridAttention
from models.h3.vdn_files import OUTPUT as VDN_OUTPUT
from shared.execution import Execution, Norm, chunks_of
from shared.kernels.plain import Encoding, Kernels, Rows
from shared.weights.header import Shapes
from shared.weights.linear import Affine, Linear, Weights, within


class Pass(NamedTuple):
    """The sequence on its way through the blocks."""

    x: Tensor  # the residual stream [rows, dim], in fp32: some rows reach millions
    groups: Tensor | None  # each row's group, if there are several
    rope: Tensor
    modulation: Tensor  # the current block's, in fp32: [6, groups, dim]


class FeedForward(nn.Module):
    """SwiGLU."""

    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.gate = Linear(within(weights, "gate"))
        self.up = Linear(within(weights, "up"))
        self.down = Linear(within(weights, "down"))

    def forward(self, normed: Rows, kernels: Kernels) -> Tensor:
        hidden = kernels.swiglu(self.gate(normed, kernels), self.up(normed, kernels), self.down.takes)
        out: Tensor = self.down(hidden, kernels)
        return out


class Block(nn.Module):
    """One block, built on tensors that it does not copy. They may be a GPU buffer that offloading refills."""

    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.norm1 = Affine(within(weights, "norm1"))
        kind = HybridAttention if VDN_OUTPUT in weights else Attention
        self.attn = kind(within(weights, "attn"))
        self.norm2 = Affine(within(weights, "norm2"))
        self.ff = FeedForward(within(weights, "ff"))

    def forward(self, state: Pass, run: Execution, sparse: SparseLayer | None = None) -> None:
        """Updates `state.x` in place."""
        shift, scale, gate, ff_shift, ff_scale, ff_gate = state.modulation
        norm1 = modulated(self.norm1.weight, shift, scale, self.attn.q.takes)
        norm2 = modulated(self.norm2.weight, ff_shift, ff_scale, self.ff.up.takes)
        chunks = chunks_of(state.x, state.groups, run)
        attention = self.attn.prepare(chunks, norm1, state.rope, run, sparse)  # K and V of every row
        for x in chunks:
            x.add(attention(x.norm(norm1), x.rows), gate)
            x.add(self.ff(x.norm(norm2), run.kernels), ff_gate)
            x.flush()


def modulated(weight: Tensor, shift: Tensor, scale: Tensor, encoding: Encoding) -> Norm:
    """An RMS norm with this weight, times (1 + scale), plus shift."""
    return Norm(weight * (1 + scale), shift, encoding, EPSILON)


def zero_biases(shapes: Shapes) -> dict[str, Tensor]:
    """A bias of zeros for each of a block's matrices. H3's have none, but a `Linear` takes its output type from one."""
    rows = {name.removesuffix("weight"): shape[0] for name, shape in shapes.items() if len(shape) == 2}
    return {f"{module}bias": torch.zeros(count, device="cpu") for module, count in rows.items()}
