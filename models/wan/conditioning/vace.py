"""VACE: control blocks see what to keep, what to make anew, the mask between the two, and reference images."""

import torch
from torch import Tensor
from torch.nn import functional as F

from models.runtime import MediaEncoders, WindowInputs
from models.wan.conditioning.base import Conditioning
from models.wan.conditioning.pixels import Frames, given_frames, on_white, signed, stretched
from models.wan.config import TransformerConfig


class Vace(Conditioning):
    def __init__(self, inputs: WindowInputs, encoders: MediaEncoders, config: TransformerConfig) -> None:
        given, size = given_frames(inputs, stretched), (inputs.height, inputs.width)
        video, masks = inputs.control_video, inputs.control_mask
        controlled = 0 if video is None else len(video)

        def pixels(frame: int) -> Tensor:
            if frame in given:
                return given[frame]
            return signed(video[frame]) if video is not None and frame < controlled else torch.zeros(*size, 3)

        def mask(frame: int) -> Tensor:
            """[height, width, 1], and 1 where the model is to make the picture."""
            if frame in given or masks is None or frame >= controlled:
                return torch.full((*size, 1), float(frame not in given))
            return (signed(masks[min(frame, len(masks) - 1), :, :, :1]) + 1) / 2

        kept = encoders.encode_video(Frames(inputs.frames, lambda frame: pixels(frame) * (mask(frame) <= 0.5)))
        made = encoders.encode_video(Frames(inputs.frames, lambda frame: pixels(frame) * (mask(frame) > 0.5)))
        _, count, rows, _ = kept.shape
        nearest = [(2 * index + 1) * inputs.frames // (2 * count) for index in range(count)]
        cells = [F.pixel_unshuffle(mask(frame).permute(2, 0, 1), inputs.height // rows) for frame in nearest]
        control = torch.cat((kept, made, torch.stack(cells, 1)))[None]
        if inputs.references:
            alone = [encoders.encode_video([on_white(image, *size)]) for image in inputs.references]
            self.prefix = torch.cat(alone, 1)[None]
            control = torch.cat((F.pad(self.prefix, (0, 0, 0, 0, 0, 0, 0, control.shape[1] - len(kept))), control), 2)
        self.control, self.control_scale = control, inputs.control_scale
