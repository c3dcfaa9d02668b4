"""The conditioning of Stable Video Infinity (SVI) 2 Pro, a pair of LoRAs for I2V-A14B."""

import torch
from torch import Tensor

from models.runtime import MediaEncoders, WindowInputs
from models.wan.conditioning.base import Conditioning
from models.wan.conditioning.pixels import signed, stretched
from models.wan.config import TransformerConfig


class Anchored(Conditioning):
    """Adds I2V's input channels, filled so that every window sees the same image of the subject: the anchor.

    latent frame    latents                                  mask
    0               the anchor, encoded alone                1
    1 to m          the last m of the window before          0
    the rest        zeros, where I2V has encoded grey        0

    A window that leads in with 1 + 4m frames has m such motion latents. All frames start from noise.
    """

    def __init__(self, inputs: WindowInputs, encoders: MediaEncoders, config: TransformerConfig) -> None:
        assert inputs.anchor
        known = encoders.encode_video([stretched(inputs.anchor, inputs.height, inputs.width)])
        if inputs.lead_latents is not None:
            known = torch.cat((known, inputs.lead_latents), 1)
        elif inputs.lead is not None:
            # A file has no latents of its own. The first of an encoded clip holds one frame only, and so no motion.
            known = torch.cat((known, encoders.encode_video([signed(frame) for frame in inputs.lead])[:, 1:]), 1)

        channels, known_frames, rows, columns = known.shape
        time_stride = config.in_channels - 2 * channels  # the mask has a channel for each frame of a latent frame
        latent_frames = (inputs.frames - 1) // time_stride + 1
        mask = torch.zeros(time_stride, latent_frames, rows, columns)
        mask[:, 0] = 1
        padding = torch.zeros(channels, latent_frames - known_frames, rows, columns)
        self._channels = torch.cat((mask, torch.cat((known, padding), 1)))[None]

    def model_input(self, latents: Tensor) -> Tensor:
        return torch.cat((latents, self._channels.to(latents)), 1)
