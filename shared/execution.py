"""How a transformer's blocks are run, whatever the model: the settings of a run, and the chunks that it works in."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from shared.attention.router import Attention
from shared.attention.sparse.method import Method
from shared.kernels.plain import Encoding, Kernels, Rows
from shared.memory.graphs import Eager
from shared.parallel.portion import Portion


@dataclass(frozen=True)
class Execution:
    """The settings that a transformer runs under. The defaults are plain PyTorch, on all tokens at once."""

    kernels: Kernels = field(default_factory=Kernels)
    attention: Attention = field(default_factory=Attention)
    graphs: Eager = field(default_factory=Eager)
    chunk: int | None = None  # tokens at a time, for everything but K and V
    together: bool = False  # all samples pass a block before the next is fetched
    between_blocks: Callable[[], None] = lambda: None
    sparse: Method | None = None  # for self-attention past its dense layers; tokens then run in its order
    portion: Portion = field(default_factory=Portion)  # the tokens and samples that this process computes
    contexts: dict[tuple[int, int], Tensor] | None = None  # cross-attention's K and V, cached by block and sample


class Chunk:
    """Consecutive tokens of a residual stream, which are updated in place."""

    def __init__(self, stream: Tensor, rope: Tensor, groups: Tensor | None, rows: slice, kernels: Kernels) -> None:
        self.rows = rows
        self.kernels = kernels
        self.x = stream[rows]
        self.rope = rope[rows]
        self.groups = None if groups is None else groups[rows]

    def norm(
        self, weight: Tensor, bias: Tensor, encoding: Encoding, add: Tensor | None = None, gate: Tensor | None = None
    ) -> Rows:
        return self.kernels.norm(self.x, weight, bias, self.groups, encoding, add, gate)

    def add(self, branch: Tensor, gate: Tensor | None) -> None:
        self.kernels.add(self.x, branch, gate, self.groups)
