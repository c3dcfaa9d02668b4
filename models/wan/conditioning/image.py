"""I2V and FLF2V: more input channels, with a clip that is grey but for the given frames, and a mask of those."""

import torch
from PIL import Image
from torch import Tensor

from models.runtime import MediaEncoders, WindowInputs
from models.wan.conditioning.base import Conditioning
from models.wan.conditioning.pixels import given_frames, stretched
from models.wan.config import TransformerConfig


class MaskedImages(Conditioning):
    def __init__(self, inputs: WindowInputs, encoders: MediaEncoders, config: TransformerConfig) -> None:
        given, grey = given_frames(inputs, stretched), torch.zeros(inputs.height, inputs.width, 3)
        latents = encoders.encode_video([given.get(frame, grey) for frame in range(inputs.frames)])
        # A channel for each of a latent frame's pixel frames; the first latent frame has but one, in all of them.
        stride = config.in_channels - 2 * len(latents)
        known = torch.tensor([float(max(frame, 0) in given) for frame in range(1 - stride, inputs.frames)])
        mask = known.view(-1, stride).T[:, :, None, None].expand(-1, -1, *latents.shape[2:])
        self._channels = torch.cat((mask, latents))[None]
        if config.image_dim:
            self.clip = encoders.encode_images(_for_clip(inputs, config)).flatten(0, 1)[None]

    def model_input(self, latents: Tensor) -> Tensor:
        return torch.cat((latents, self._channels.to(latents)), 1)


def _for_clip(inputs: WindowInputs, config: TransformerConfig) -> list[Image.Image]:
    """FLF2V sees the first image and the last; where there is only one, it stands for both."""
    first = inputs.image if inputs.lead is None else Image.fromarray(inputs.lead[0])
    images = [image for image in (first, inputs.end_image) if image]
    return [images[0], images[-1]] if config.image_positions else images[:1]
