"""The records that carry a prediction's inputs to the blocks."""

from typing import NamedTuple

from torch import Tensor

from models.wan.animate.attention import DrivingKeys


class Pass(NamedTuple):
    """The blocks' inputs for one sample (one CFG pass).

    But for `driving`, it holds only tensors, so that a CUDA graph can replay it.
    """

    x: Tensor  # the residual stream: [tokens, dim], fp32, updated in place
    time: Tensor  # the modulation: [6, timesteps, dim]
    groups: Tensor | None  # which timestep each token has, if there are several
    rope: Tensor  # [tokens, pairs, (cos, sin)]
    text: Tensor  # [prompts, rows, dim]; the last row stands for all the padding, and a second prompt is NAG's
    image: Tensor | None  # [CLIP tokens, dim]
    control: Tensor | None  # the residual stream of the VACE blocks
    control_gate: Tensor | None  # the strength of VACE's hints: [1, dim]
    nag_scale: Tensor | None = None  # a scalar
    context: Tensor | None = None  # the next block's cross-attention K and V, if those are cached
    driving: DrivingKeys | None = None  # Animate 2: what the next block sees of the driving stream


def context_shape(text: Tensor, image: Tensor | None) -> tuple[int, int, int]:
    """The shape of `Pass.context`: [(K, V), the rows of all prompts and then the image's, dim]."""
    prompts, rows, dim = text.shape
    image_rows = 0 if image is None else len(image)
    return 2, prompts * rows + image_rows, dim


class Adjustments(NamedTuple):
    """The options that make a prediction depart from the plain model's."""

    riflex: bool = False  # slows one rotary frequency, so that a long video does not repeat
    unwanted: Tensor | None = None  # the embedded negative prompt of normalised attention guidance (NAG)
    nag_scale: float = 1.0
    skip_layers: tuple[int, ...] = ()  # skip-layer guidance: blocks that only the first (positive) sample runs
