"""The conditioning of I2V and FLF2V."""

import torch
from PIL import Image
from torch import Tensor

from models.runtime import MediaEncoders, WindowInputs
from models.wan.conditioning.base import Conditioning
from models.wan.conditioning.pixels import given_frames, stretched
from models.wan.config import TransformerConfig


class MaskedImages(Conditioning):
    """Adds input channels: the latents of a clip that is grey except for the given frames, and a mask of those."""

    def __init__(self, inputs: WindowInputs, encoders: MediaEncoders, config: TransformerConfig) -> None:
        given = given_frames(inputs, stretched)
        self._channels = masked_clip(given, inputs.frames, (inputs.height, inputs.width), encoders, config)[None]
        if config.image_dim:
            self.clip = encoders.encode_images(_for_clip(inputs, config)).flatten(0, 1)[None]

    def model_input(self, latents: Tensor) -> Tensor:
        return torch.cat((latents, self._channels.to(latents)), 1)


def masked_clip(
    given: dict[int, Tensor], frames: int, size: tuple[int, int], encoders: MediaEncoders, config: TransformerConfig
) -> Tensor:
    """The mask of the given frames, and the latents of a clip that is grey elsewhere. `size` is (height, width)."""
    grey = torch.zeros(*size, 3)
    latents = encoders.encode_video([given.get(frame, grey) for frame in range(frames)])
    # The mask has one channel for each pixel frame of a latent frame. The first latent frame holds only pixel
    # frame 0, which is repeated in all its channels.
    time_stride = config.in_channels - 2 * len(latents)
    pixel_frames = [0] * (time_stride - 1) + list(range(frames))
    known = torch.tensor([float(frame in given) for frame in pixel_frames])
    mask = known.view(-1, time_stride).T[:, :, None, None].expand(-1, -1, *latents.shape[2:])
    return torch.cat((mask, latents))


def _for_clip(inputs: WindowInputs, config: TransformerConfig) -> list[Image.Image]:
    """The images for CLIP: the first, and for FLF2V the last too. If there is only one, FLF2V gets it twice."""
    first = inputs.image if inputs.lead is None else Image.fromarray(inputs.lead[0])
    images = [image for image in (first, inputs.end_image) if image]
    return [images[0], images[-1]] if config.image_positions else images[:1]
