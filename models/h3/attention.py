"""A block's attention over the whole sequence. It prepares its keys and values once, then takes queries by chunks."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from models.h3.config import EPSILON
from shared.execution import Chunk, Execution, Norm
from shared.kernels.plain import Kernels, Rows
from shared.weights.linear import Affine, Linear
from shared.weights.projections import Projections

Attend = Callable[[Tensor, int], Tensor]  # takes a chunk of queries [1, rows, heads, width] and its first row's place
Layer = Callable[[Rows, slice], Tensor]  # takes a chunk's normed rows and their place, and gives the layer's output


class SparseMethod(Protocol):
    """A sparse attention mode, set up for one sequence."""

    @property
    def tally(self) -> Tensor:
        """Blocks computed, and blocks in all."""

    @property
    def whole_queries(self) -> bool:
        """Whether it needs all queries at once."""

    def prepare(self, layer: int, k: Tensor, v: Tensor) -> Attend: ...


class SparseLayer(NamedTuple):
    """A sparse method, and the block that is using it."""

    method: SparseMethod
    layer: int


class Attention(Projections):
    """Attention among all the sequence's rows. Each head of Q and K has its own RMS norm."""

    def prepare(
        self, chunks: list[Chunk], norm: Norm, rope: Tensor, run: Execution, sparse: SparseLayer | None
    ) -> Layer:
        """Computes K and V of every row, and returns the rest of the layer as a function of one chunk."""
        kernels = run.kernels
        k, v = self.project_all((self.k, self.v), chunks, norm, kernels)
        k, v = self.norm_and_rope(k, self.norm_k, rope, chunks, kernels), self.split_heads(v)
        attend = sparse.method.prepare(sparse.layer, k, v) if sparse else run.attention.prepare(k, v)
        del k, v
        if sparse and sparse.method.whole_queries:
            (q,) = self.project_all((self.q,), chunks, norm, kernels)
            attended = attend(self.norm_and_rope(q, self.norm_q, rope, chunks, kernels), 0)
            return lambda normed, rows: self.output(attended[:, rows], kernels)

        def layer(normed: Rows, rows: slice) -> Tensor:
            x = kernels.head_rms_rope(self.q(normed, kernels), self.norm_q.weight, rope[rows], EPSILON)
            x = attend(self.split_heads(x), rows.start)  # one name, so that the queries are freed here
            return self.output(x, kernels)

        return layer

    def project_all(
        self, linears: tuple[Linear, ...], chunks: list[Chunk], norm: Norm, kernels: Kernels
    ) -> list[Tensor]:
        """Each linear's output for every row."""
        if len(chunks) == 1:
            # The queries need the same norm. Caching it for several chunks would undo their saving of memory.
            chunks[0].cache_norm(norm)
        first = chunks[0].values
        rows = sum(len(chunk.values) for chunk in chunks)
        outputs = [torch.empty(rows, len(one.bias), dtype=one.gives, device=first.device) for one in linears]
        for chunk in chunks:
            normed = chunk.norm(norm)
            for linear, output in zip(linears, outputs, strict=True):
                linear(normed, kernels, out=output[chunk.rows])
            del normed
        return outputs

    def norm_and_rope(self, x: Tensor, norm: Affine, rope: Tensor, chunks: list[Chunk], kernels: Kernels) -> Tensor:
        """All of Q or K after its norm and RoPE, which are applied in place, and split into heads."""
        for chunk in chunks:
            kernels.head_rms_rope(x[chunk.rows], norm.weight, rope[chunk.rows], EPSILON)
        return self.split_heads(x)

    def output(self, attended: Tensor, kernels: Kernels) -> Tensor:
        out: Tensor = self.o(kernels.quantise(attended.flatten(2)[0].contiguous(), self.o.takes), kernels)
        return out

    def split_heads(self, x: Tensor) -> Tensor:
        """[rows, width] to [1, rows, heads, head width]."""
        return x.view(1, len(x), -1, len(self.norm_q.weight))
