"""The base class of all conditioning, which by itself is text to video."""

from typing import NamedTuple

from torch import Tensor

from models.runtime import MediaEncoders, WindowInputs
from models.wan.config import TransformerConfig


class DrivingInputs(NamedTuple):
    """The inputs of Animate 2's second stream."""

    latents: Tensor  # with their conditioning channels
    clip: Tensor  # the CLIP tokens of its first frame
    slots: tuple[int, int]  # the latent frames of a full window, and the tokens that the requested area holds
    bias: float  # added to the logits of the keys of generated frame 1, in every block


class Conditioning:
    """What a variant adds to the denoising loop. Its tensors stay on the CPU. Latents are [1, C, F, H, W]."""

    clip: Tensor | None = None  # CLIP tokens, for cross-attention
    control: Tensor | None = None  # the input of VACE's control blocks
    control_scale = 1.0
    prefix: Tensor | None = None  # latent frames that are denoised before the video's own, and then dropped
    padding = 0  # how many latent frames are denoised after the video's own, and then dropped
    driving: DrivingInputs | None = None

    def __init__(self, inputs: WindowInputs, encoders: MediaEncoders, config: TransformerConfig) -> None:
        """Encodes one window's inputs. Text to video has none."""

    def model_input(self, latents: Tensor) -> Tensor:
        """The latents, with any conditioning channels joined on."""
        return latents

    def time(self, noisy: Tensor, clean: Tensor, frames: int) -> Tensor:
        """One embedded timestep for all frames, or one for each. `noisy` is the step's, and `clean` is timestep 0."""
        return noisy[None]

    def constrain(self, latents: Tensor) -> Tensor:
        """Overwrites the known frames with their clean latents. It is called at the start and after every step."""
        return latents
