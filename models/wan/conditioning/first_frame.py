"""The conditioning of TI2V."""

import torch
from torch import Tensor

from models.runtime import MediaEncoders, WindowInputs
from models.wan.conditioning.base import Conditioning
from models.wan.conditioning.pixels import covering, given_frames
from models.wan.config import TransformerConfig


class FirstFrame(Conditioning):
    """The given frames are the video's first latents. They are kept clean, and have timestep 0."""

    def __init__(self, inputs: WindowInputs, encoders: MediaEncoders, config: TransformerConfig) -> None:
        given = given_frames(inputs, covering)
        self._known = encoders.encode_video(list(given.values()))[None] if given else None

    def time(self, noisy: Tensor, clean: Tensor, frames: int) -> Tensor:
        if self._known is None:
            return noisy[None]
        return torch.stack([clean if frame < self._known.shape[2] else noisy for frame in range(frames)])

    def constrain(self, latents: Tensor) -> Tensor:
        if self._known is None:
            return latents
        return torch.cat((self._known.to(latents), latents[:, :, self._known.shape[2] :]), 2)
