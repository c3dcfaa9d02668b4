"""How a transformer's blocks are run, whatever the model: the settings of a run, and the chunks that it works in."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from shared.attention.router import Attention
from shared.attention.sparse.method import Method
from shared.kernels.plain import Encoding, Kernels, Rows
from shared.memory.driving_cache import DrivingCache
from shared.memory.graphs import Eager
from shared.parallel.portion import Portion


@dataclass(frozen=True)
class Execution:
    """The settings that a transformer runs under. The defaults are plain PyTorch, on all tokens at once."""

    kernels: Kernels = field(default_factory=Kernels)
    attention: Attention = field(default_factory=Attention)
    graphs: Eager = field(default_factory=Eager)
    chunk: int | None = None  # how many tokens a block processes at once; K and V always cover all tokens
    together: bool = False  # run each block on all CFG passes before fetching the next block
    between_blocks: Callable[[], None] = lambda: None
    sparse: Method | None = None  # sparse self-attention, after its dense layers; it may reorder the tokens
    portion: Portion = field(default_factory=Portion)  # the tokens and samples that this process computes
    contexts: dict[tuple[int, int], Tensor] | None = None  # cross-attention's K and V, cached by block and sample
    driving_cache: DrivingCache = field(default_factory=DrivingCache)


class Norm(NamedTuple):
    """A layer norm. `weight` and `bias` have one row, or one for each timestep if tokens differ in that."""

    weight: Tensor
    bias: Tensor
    encoding: Encoding  # of the result: the form that the next linear takes
    rms_epsilon: float | None = None  # makes it an RMS norm


class Chunk:
    """Consecutive tokens of a residual stream, which are updated in place.

    `add` is lazy. It only keeps the layer's output, and the next `norm` adds it in the same kernel, which saves a trip
    through memory. So a function that adds must end with `norm` or `flush`: a CUDA graph records no Python state.
    """

    def __init__(self, stream: Tensor, groups: Tensor | None, rows: slice, kernels: Kernels) -> None:
        self.rows = rows
        self.values = stream[rows]
        self._groups = None if groups is None else groups[rows]
        self._kernels = kernels
        self._pending: tuple[Tensor, Tensor | None] | None = None  # a branch and its gate
        self._cached: tuple[Norm, Rows] | None = None

    def add(self, branch: Tensor, gate: Tensor | None = None) -> None:
        """x += gate * branch, at the next `norm` or `flush`."""
        self.flush()
        self._pending = branch, gate
        self._cached = None

    def norm(self, norm: Norm) -> Rows:
        """The layer norm of these tokens, with every branch added."""
        if self._cached is not None and self._cached[0] is norm:
            return self._cached[1]
        branch, gate = self._pending or (None, None)
        self._pending = None
        return self._kernels.norm(
            self.values, norm.weight, norm.bias, self._groups, norm.encoding, branch, gate, norm.rms_epsilon
        )

    def cache_norm(self, norm: Norm) -> None:
        """Computes a norm now, and keeps it for `norm` to return until the next `add`."""
        self._cached = norm, self.norm(norm)

    def flush(self) -> None:
        """Adds the pending branch, if there is one."""
        if self._pending is not None:
            branch, gate = self._pending
            self._pending = None
            self._kernels.add(self.values, branch, gate, self._groups)


def chunks_of(stream: Tensor, groups: Tensor | None, run: Execution) -> list[Chunk]:
    """Splits a residual stream [tokens, dim]. `groups` says which timestep each token has, if there are several."""
    size = run.chunk or len(stream)
    return [Chunk(stream, groups, slice(start, start + size), run.kernels) for start in range(0, len(stream), size)]
