"""Prepares images and frames as the VAE takes them: [height, width, 3] in -1 to 1."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.nn import functional as F

from models.runtime import WindowInputs

SIZE_ROUNDING = 16  # a size derived from an image's shape may be this many pixels off on a side


@dataclass(frozen=True)
class Frames:
    """A video whose frames are made as they are read, since 81 frames of 720p would take 0.9 GB in fp32."""

    count: int
    make: Callable[[int], Tensor]

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.make, range(self.count))


def signed(picture: Image.Image | np.ndarray) -> Tensor:
    """Bytes to floats in -1 to 1."""
    return torch.from_numpy(np.array(picture, np.float32)).div_(127.5).sub_(1)


def resized(pixels: Tensor, height: int, width: int, mode: str) -> Tensor:
    return F.interpolate(pixels.permute(2, 0, 1)[None], (height, width), mode=mode)[0].permute(1, 2, 0)


def covering(image: Image.Image, height: int, width: int) -> Tensor:
    """Scales the image to cover the frame, and crops what is left over."""
    return signed(ImageOps.fit(image, (width, height), Image.Resampling.LANCZOS))


def stretched(image: Image.Image, height: int, width: int) -> Tensor:
    """The official bicubic resize. An image of quite another shape is cropped instead, as it would be distorted."""
    if width / (height + SIZE_ROUNDING) <= image.width / image.height <= (width + SIZE_ROUNDING) / height:
        return resized(signed(image), height, width, "bicubic")
    return covering(image, height, width)


def on_white(image: Image.Image, height: int, width: int) -> Tensor:
    """Scales the image to fit inside the frame, and centres it on white."""
    scale = min(height / image.height, width / image.width)
    rows = max(int(image.height * scale), 1)
    columns = max(int(image.width * scale), 1)
    top = (height - rows) // 2
    left = (width - columns) // 2
    canvas = torch.ones(height, width, 3)
    canvas[top : top + rows, left : left + columns] = resized(signed(image), rows, columns, "bilinear")
    return canvas


def given_frames(inputs: WindowInputs, fit: Callable[[Image.Image, int, int], Tensor]) -> dict[int, Tensor]:
    """The frames that the window must show, by index. `fit` brings an image to the video's size."""
    given = {}
    if inputs.end_image:
        given[inputs.frames - 1] = fit(inputs.end_image, inputs.height, inputs.width)
    if inputs.image:
        given[0] = fit(inputs.image, inputs.height, inputs.width)
    if inputs.lead is not None:
        for index, frame in enumerate(inputs.lead):
            given[index] = signed(frame)
    return given


def source_frames(inputs: WindowInputs) -> Frames | None:
    """The frames of the video to restyle, if there is one."""
    video = inputs.source_video
    if video is None:
        return None
    return Frames(inputs.frames, lambda frame: signed(video[frame]))
