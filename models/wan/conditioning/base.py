"""What the denoising loop asks of a variant, and what a variant is made from."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from PIL.Image import Image
from torch import Tensor

from models.wan.config import TransformerConfig


@dataclass(frozen=True)
class Material:
    """One window's inputs. Frames are uint8 [F, height, width, 3]; images are as the user gave them."""

    frames: int
    height: int
    width: int
    lead: np.ndarray | None = None  # the 4n + 1 frames that it carries on from
    image: Image | None = None
    end_image: Image | None = None
    control_video: np.ndarray | None = None  # may end early
    control_mask: np.ndarray | None = None  # if it ends early, its last frame stays
    control_scale: float = 1.0
    references: Sequence[Image] = ()


class Encoders(Protocol):
    def encode(self, video: Iterable[Tensor]) -> Tensor:
        """Frames [height, width, 3] in -1 to 1, which may be read several times, to latents [C, F, H, W]."""

    def see(self, images: Sequence[Image]) -> Tensor:
        """CLIP tokens [images, tokens, width]."""


class Conditioning:
    """By itself it is text to video, which adds nothing. Its tensors stay on the CPU. Latents are [1, C, F, H, W]."""

    clip: Tensor | None = None
    control: Tensor | None = None
    control_scale = 1.0
    prefix: Tensor | None = None  # latent frames that are denoised before the video's own, and then dropped

    def __init__(self, material: Material, encoders: Encoders, config: TransformerConfig) -> None:
        pass

    def model_input(self, latents: Tensor) -> Tensor:
        return latents

    def time(self, noisy: Tensor, clean: Tensor, frames: int) -> Tensor:
        """The embedded timestep of all frames or of each, from the step's own and that of 0."""
        return noisy[None]

    def constrain(self, latents: Tensor) -> Tensor:
        """Restores what is known, at the start and after every step."""
        return latents
