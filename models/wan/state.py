"""What the blocks work on."""

from typing import NamedTuple

from torch import Tensor

from shared.execution import Chunk, Execution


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


def chunks_of(stream: Tensor, state: Pass, run: Execution) -> list[Chunk]:
    size = run.chunk or len(stream)
    starts = range(0, len(stream), size)
    return [Chunk(stream, state.rope, state.groups, slice(start, start + size), run.kernels) for start in starts]
