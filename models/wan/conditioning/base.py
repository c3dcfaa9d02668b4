"""What the denoising loop asks of a variant, and what a variant is made from."""

from torch import Tensor

from models.runtime import MediaEncoders, WindowInputs
from models.wan.config import TransformerConfig


class Conditioning:
    """By itself it is text to video, which adds nothing. Its tensors stay on the CPU. Latents are [1, C, F, H, W]."""

    clip: Tensor | None = None
    control: Tensor | None = None
    control_scale = 1.0
    prefix: Tensor | None = None  # latent frames that are denoised before the video's own, and then dropped

    def __init__(self, inputs: WindowInputs, encoders: MediaEncoders, config: TransformerConfig) -> None:
        pass

    def model_input(self, latents: Tensor) -> Tensor:
        return latents

    def time(self, noisy: Tensor, clean: Tensor, frames: int) -> Tensor:
        """The embedded timestep of all frames or of each, from the step's own and that of 0."""
        return noisy[None]

    def constrain(self, latents: Tensor) -> Tensor:
        """Restores what is known, at the start and after every step."""
        return latents
