"""Several pictures of one size in a labelled grid."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

MIN_TILE_WIDTH = 256  # room for a label
MAX_WIDTH = 3840  # what browsers still play
MAX_IN_ONE_ROW = 3


class ContactSheet:
    def __init__(self, size: tuple[int, int], labels: Sequence[str]) -> None:
        columns = len(labels) if len(labels) <= MAX_IN_ONE_ROW else math.ceil(math.sqrt(len(labels)))
        scale = min(math.ceil(MIN_TILE_WIDTH / size[0]), MAX_WIDTH / (columns * size[0]))
        self._tile = width, height = _even(size[0] * scale), _even(size[1] * scale)
        band = _even(max(24, width / 16))
        self.size = columns * width, math.ceil(len(labels) / columns) * (band + height)
        self._sheet = Image.new("RGB", self.size)
        self._corners = []
        draw, font = ImageDraw.Draw(self._sheet), ImageFont.load_default(band * 0.6)
        for index, label in enumerate(labels):
            left, top = index % columns * width, index // columns * (band + height)
            draw.text((left + band / 4, top + band / 2), label, fill="white", font=font, anchor="lm")
            self._corners.append((left, top + band))

    def show(self, pictures: Sequence[np.ndarray]) -> np.ndarray:
        for corner, pixels in zip(self._corners, pictures, strict=True):
            self._sheet.paste(Image.fromarray(pixels).resize(self._tile), corner)
        return np.asarray(self._sheet)


def _even(length: float) -> int:
    return max(2, int(length) // 2 * 2)
