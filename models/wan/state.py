"""What the blocks work on, and how they are to run."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from shared.attention.router import Attention
from shared.attention.sparse.method import Method
from shared.kernels.plain import Encoding, Kernels, Rows
from shared.memory.graphs import Eager
from shared.parallel.portion import Portion


class Pass(NamedTuple):
    """One sample on its way through the blocks. Only tensors, so that a graph can be replayed on new values."""

    x: Tensor  # the residual stream: [tokens, dim], fp32, updated in place
    time: Tensor  # [6, timesteps, dim]
    groups: Tensor | None  # which timestep each token has, if there are several
    rope: Tensor  # [tokens, pairs, (cos, sin)]
    text: Tensor  # [prompts, rows, dim]; the last row stands for all the padding, and a second prompt is NAG's
    image: Tensor | None  # [CLIP tokens, dim]
    control: Tensor | None  # the control blocks' own residual stream
    control_gate: Tensor | None  # [1, dim]
    nag_scale: Tensor | None = None  # no axes
    context: Tensor | None = None  # the coming block's keys and values of the text and image, if they are kept


def context_shape(text: Tensor, image: Tensor | None) -> tuple[int, int, int]:
    prompts, rows, dim = text.shape
    return 2, prompts * rows + (0 if image is None else len(image)), dim


class Adjustments(NamedTuple):
    """Where a prediction departs from the plain model."""

    riflex: bool = False
    unwanted: Tensor | None = None  # embedded text that cross-attention steers away from
    nag_scale: float = 1.0
    skip_layers: tuple[int, ...] = ()  # for every sample but the first


@dataclass(frozen=True)
class Execution:
    kernels: Kernels = field(default_factory=Kernels)
    attention: Attention = field(default_factory=Attention)
    graphs: Eager = field(default_factory=Eager)
    chunk: int | None = None  # tokens at a time, for everything but K and V
    together: bool = False  # all samples pass a block before the next is fetched
    between_blocks: Callable[[], None] = lambda: None
    sparse: Method | None = None  # for self-attention past its dense layers; tokens then run in its order
    portion: Portion = field(default_factory=Portion)  # the tokens and samples that this process computes
    contexts: dict[tuple[int, int], Tensor] | None = None  # kept by block and sample, for one set of prompts


class Chunk:
    """A run of tokens in a residual stream."""

    def __init__(self, stream: Tensor, state: Pass, rows: slice, kernels: Kernels) -> None:
        self.rows, self.kernels = rows, kernels
        self.x, self.rope = stream[rows], state.rope[rows]
        self.groups = None if state.groups is None else state.groups[rows]

    def norm(
        self, weight: Tensor, bias: Tensor, encoding: Encoding, add: Tensor | None = None, gate: Tensor | None = None
    ) -> Rows:
        return self.kernels.norm(self.x, weight, bias, self.groups, encoding, add, gate)

    def add(self, branch: Tensor, gate: Tensor | None) -> None:
        self.kernels.add(self.x, branch, gate, self.groups)


def chunks_of(stream: Tensor, state: Pass, run: Execution) -> list[Chunk]:
    size = run.chunk or len(stream)
    return [Chunk(stream, state, slice(start, start + size), run.kernels) for start in range(0, len(stream), size)]
