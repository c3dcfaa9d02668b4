"""The conditioning of Animate 2."""

import torch
from PIL import Image
from torch import Tensor

from models.runtime import MediaEncoders, WindowInputs
from models.wan.conditioning.base import Conditioning, DrivingInputs
from models.wan.conditioning.image import masked_clip
from models.wan.conditioning.pixels import Frames, signed
from models.wan.config import PATCH, TransformerConfig
from shared.media.letterbox import letterboxed


class Animated(Conditioning):
    """Adds I2V's input channels with the character's image as a frame in front, and a driving stream.

    stream       latent frame    channels
    generated    0               noise, a mask of 1, the image encoded alone
    generated    1 to n          noise, and I2V's mask and latents of a clip that is grey after the frames it continues
    driving      0 to n - 1      the driving video's latents, a mask of 1, and those latents again
    """

    bias = 0.0  # see `DrivingInputs`

    def __init__(self, inputs: WindowInputs, encoders: MediaEncoders, config: TransformerConfig) -> None:
        assert inputs.image and inputs.driving
        size = inputs.height, inputs.width
        frames = inputs.driving.frames
        image = letterboxed(inputs.image, (inputs.width, inputs.height))
        lead = {} if inputs.lead is None else dict(enumerate(map(signed, inputs.lead)))
        character = masked_clip({0: signed(image)}, 1, size, encoders, config)
        video = masked_clip(lead, len(frames), size, encoders, config)
        self._channels = torch.cat((character, video), 1)[None]
        self.prefix = character[None, -config.out_channels :]

        latents = encoders.encode_video(Frames(len(frames), lambda index: signed(frames[index])))
        time_stride = config.in_channels - 2 * len(latents)
        self.padding = (len(frames) - inputs.frames) // time_stride
        mask = torch.ones(time_stride, *latents.shape[1:])
        self.clip, driving_clip = encoders.encode_images([image, Image.fromarray(frames[0])]).split(1)

        token_side = PATCH * inputs.height // character.shape[2]
        slots = (inputs.driving.full_window - 1) // time_stride + 1, inputs.driving.area // token_side**2
        self.driving = DrivingInputs(torch.cat((latents, mask, latents))[None], driving_clip, slots, self.bias)

    def model_input(self, latents: Tensor) -> Tensor:
        return torch.cat((latents, self._channels.to(latents)), 1)


class AnimatedDistilled(Animated):
    """The same for the distilled model, which gives less weight to the video's first frame."""

    bias = -1.3
