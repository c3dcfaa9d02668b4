"""Brings frames to an exact size, by Lanczos scaling and a centre crop. Imports no torch."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from math import ceil, floor
from typing import NamedTuple

import numpy as np
from PIL import Image

Size = tuple[int, int]  # width, height
_LANCZOS = Image.Resampling.LANCZOS
_LANCZOS_REACH = 3  # pixels that the filter reads on each side
_BAND_ROWS = 128  # of the result, for one thread


class Crop(NamedTuple):
    """A rectangle whose edges may lie between pixels, so that scaling it stretches nothing."""

    left: float
    top: float
    right: float
    bottom: float


class Box(NamedTuple):
    """A rectangle of whole pixels."""

    left: int
    top: int
    right: int
    bottom: int

    @property
    def size(self) -> Size:
        return self.right - self.left, self.bottom - self.top

    @property
    def slices(self) -> tuple[slice, slice]:
        """Its rows and its columns, to index a frame with."""
        return slice(self.top, self.bottom), slice(self.left, self.right)

    def within(self, outer: "Box", scale: int) -> "Box":
        """Where it lies in a picture of `outer` that is enlarged `scale` times."""
        left, top = (self.left - outer.left) * scale, (self.top - outer.top) * scale
        width, height = self.size
        return Box(left, top, left + width * scale, top + height * scale)


def resize(frames: Iterable[np.ndarray], size: Size) -> Iterator[np.ndarray]:
    """Yields each frame at exactly this size. A frame that already has it passes untouched."""
    for frame in frames:
        source = size_of(frame)
        yield frame if source == size else lanczos(frame, centre_crop(source, size), size)


def enlarges(source: Size, size: Size) -> bool:
    """Whether reaching `size` enlarges the picture. If not, an upscaling network has nothing to add."""
    return size[0] > source[0] or size[1] > source[1]


def kept_share(source: Size, size: Size) -> float:
    """The share of the picture that the centre crop keeps."""
    left, top, right, bottom = centre_crop(source, size)
    return (right - left) * (bottom - top) / (source[0] * source[1])


def size_of(frame: np.ndarray) -> Size:
    return frame.shape[1], frame.shape[0]


def centre_crop(source: Size, size: Size) -> Crop:
    """The largest centred part of the source that has the shape of `size`."""
    width, height = source
    spare_width = max(width - height * size[0] / size[1], 0)
    spare_height = max(height - width * size[1] / size[0], 0)
    return Crop(spare_width / 2, spare_height / 2, width - spare_width / 2, height - spare_height / 2)


def needed_region(source: Size, size: Size) -> Box:
    """The source's pixels that reach the result: the centre crop, and what Lanczos reads around it."""
    crop = centre_crop(source, size)
    reach = _LANCZOS_REACH * max((crop.right - crop.left) / size[0], 1)
    return Box(
        max(floor(crop.left - reach), 0),
        max(floor(crop.top - reach), 0),
        min(ceil(crop.right + reach), source[0]),
        min(ceil(crop.bottom + reach), source[1]),
    )


def lanczos(frame: np.ndarray, crop: Crop, size: Size) -> np.ndarray:
    """Scales a part of a frame to `size`, in bands on several cores, since one core is slower than a card's network."""
    width, height = size
    step = (crop.bottom - crop.top) / height
    reach = _LANCZOS_REACH * max(step, 1)

    def band(first: int) -> np.ndarray:
        last = min(first + _BAND_ROWS, height)
        top, bottom = crop.top + first * step, min(crop.top + last * step, crop.bottom)
        start = max(floor(top - reach), 0)
        image = Image.fromarray(frame[start : ceil(bottom + reach)])
        # One axis at a time: Pillow clips between the two, and might order them differently for a short band.
        image = image.resize((width, image.height), _LANCZOS, (crop.left, 0, crop.right, image.height))
        return np.asarray(image.resize((width, last - first), _LANCZOS, (0, top - start, width, bottom - start)))

    with ThreadPoolExecutor() as pool:
        return np.concatenate(list(pool.map(band, range(0, height, _BAND_ROWS))))
