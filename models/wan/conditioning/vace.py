"""The conditioning of VACE."""

import torch
from torch import Tensor
from torch.nn import functional as F

from models.runtime import MediaEncoders, WindowInputs
from models.wan.conditioning.base import Conditioning
from models.wan.conditioning.pixels import Frames, given_frames, on_white, signed, stretched
from models.wan.config import TransformerConfig


class Vace(Conditioning):
    """Builds the input of the control blocks.

    Its channels are the latents of the parts to keep, those of the parts to generate, and the mask between the two.
    Each reference image is one more latent frame, before the video's.
    """

    def __init__(self, inputs: WindowInputs, encoders: MediaEncoders, config: TransformerConfig) -> None:
        given = given_frames(inputs, stretched)
        size = (inputs.height, inputs.width)
        video = inputs.control_video
        masks = inputs.control_mask
        control_length = 0 if video is None else len(video)

        def pixels(frame: int) -> Tensor:
            """A given frame, or else the control video's, or else grey."""
            if frame in given:
                return given[frame]
            if video is not None and frame < control_length:
                return signed(video[frame])
            return torch.zeros(*size, 3)

        def mask(frame: int) -> Tensor:
            """[height, width, 1]: 1 where the model is to generate the picture, and 0 where it is to keep it."""
            if frame in given:
                return torch.zeros(*size, 1)
            if masks is None or frame >= control_length:
                return torch.ones(*size, 1)
            return (signed(masks[min(frame, len(masks) - 1), :, :, :1]) + 1) / 2

        kept = encoders.encode_video(Frames(inputs.frames, lambda frame: pixels(frame) * (mask(frame) <= 0.5)))
        generated = encoders.encode_video(Frames(inputs.frames, lambda frame: pixels(frame) * (mask(frame) > 0.5)))

        # The mask is not encoded. Each latent frame takes the nearest frame's, with its pixels folded into channels.
        latent_channels, latent_frames, latent_rows, _ = kept.shape
        stride = inputs.height // latent_rows
        nearest = [(2 * index + 1) * inputs.frames // (2 * latent_frames) for index in range(latent_frames)]
        folded_masks = [F.pixel_unshuffle(mask(frame).permute(2, 0, 1), stride) for frame in nearest]
        control = torch.cat((kept, generated, torch.stack(folded_masks, 1)))[None]

        if inputs.references:
            references = [encoders.encode_video([on_white(image, *size)]) for image in inputs.references]
            self.prefix = torch.cat(references, 1)[None]
            # A reference image is kept whole, so its channels for the generated parts and the mask are zero.
            other_channels = control.shape[1] - latent_channels
            padded = F.pad(self.prefix, (0, 0, 0, 0, 0, 0, 0, other_channels))
            control = torch.cat((padded, control), 2)
        self.control = control
        self.control_scale = inputs.control_scale
