"""The pictures that a clip starts from and ends on. Both the text encoder and the VAE read them."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from models.runtime import WindowInputs


def keyframes_of(inputs: WindowInputs) -> dict[int, Image.Image]:
    """Each picture at the clip's size, by the frame that it is. A clip that is continued gives its last frame.

    As in training, the first of them is stretched to that size, and a second is cropped to cover it.
    """
    first = inputs.image if inputs.lead is None else Image.fromarray(inputs.lead[-1])
    given = {frame: image for frame, image in ((0, first), (inputs.frames - 1, inputs.end_image)) if image}
    size = inputs.width, inputs.height
    return {frame: fit(given[frame].convert("RGB"), size) for frame, fit in zip(given, _FITS, strict=False)}


def pixels_of(image: Image.Image) -> Tensor:
    """[height, width, 3] in -1 to 1."""
    return torch.from_numpy(np.array(image)) / 127.5 - 1


def _stretched(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    return image.resize(size, Image.Resampling.LANCZOS)


def _cropped(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    width, height = size
    scale = max(width / image.width, height / image.height)
    covering = _stretched(image, (max(round(image.width * scale), width), max(round(image.height * scale), height)))
    left, top = (covering.width - width) // 2, (covering.height - height) // 2
    return covering.crop((left, top, left + width, top + height))


_FITS = _stretched, _cropped
