"""What needs no network: grey frames, masks, and the scaling that the networks share."""

from math import isqrt

import numpy as np

BLANK = 127  # the grey that tells VACE that a part of the picture is missing
MASK_THRESHOLD = 127  # above it, a mask's pixel is made anew

_IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
_IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)
# BT.601's weights with red and blue swapped: VACE's preprocessor converts RGB frames as if they were BGR.
_GREY_WEIGHTS = np.array([0.114, 0.587, 0.299], np.float32)
_LONGEST_SHAPE = 4  # a canvas stops growing at this aspect ratio, so that a sliver of a video cannot fill the memory


def grey(frame: np.ndarray) -> np.ndarray:
    """The frame without its colours, for VACE to colour anew."""
    return as_rgb(np.rint(frame @ _GREY_WEIGHTS))


def blank(frame: np.ndarray) -> np.ndarray:
    """A frame of the same size that shows nothing."""
    return np.full_like(frame, BLANK)


def as_rgb(values: np.ndarray) -> np.ndarray:
    """Values [height, width] from 0 to 255 as a grey frame."""
    return np.repeat(values.astype(np.uint8)[..., None], 3, axis=2)


def standardised(pixels: np.ndarray) -> np.ndarray:
    """Bytes as floats, with the mean and the deviation of ImageNet taken out."""
    return (pixels.astype(np.float32) / 255 - _IMAGENET_MEAN) / _IMAGENET_STD


def canvas_size(size: tuple[int, int], short_side: int, multiple: int) -> tuple[int, int]:
    """A size of about the same shape that has this short side, with each side rounded to a multiple."""
    scale = short_side / max(min(size), max(size) / _LONGEST_SHAPE)
    width, height = (max(round(side * scale / multiple), 1) * multiple for side in size)
    return width, height


def grown(mask: np.ndarray, radius: int) -> np.ndarray:
    """A boolean mask with every pixel added that lies within `radius` of it. A negative radius shrinks it."""
    if radius < 0:
        return ~grown(~mask, -radius)
    along_row = _distance_along_row(mask)
    height = len(mask)
    result = along_row <= radius
    for rows in range(1, min(radius, height - 1) + 1):
        is_near = along_row <= isqrt(radius**2 - rows**2)  # half the circle's width, that many rows from its centre
        result[rows:] |= is_near[:-rows]
        result[:-rows] |= is_near[rows:]
    return result


def _distance_along_row(mask: np.ndarray) -> np.ndarray:
    """For each pixel, how far the mask's nearest pixel in the same row is. It is huge if the row has none."""
    columns = np.arange(mask.shape[1], dtype=np.int32)
    far = 2**30
    last_before = np.maximum.accumulate(np.where(mask, columns, -far), axis=1)
    first_after = np.minimum.accumulate(np.where(mask, columns, far)[:, ::-1], axis=1)[:, ::-1]
    return np.minimum(columns - last_before, first_after - columns)
