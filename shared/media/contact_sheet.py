"""Several pictures in a labelled grid."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

MIN_TILE_WIDTH = 256  # room for a label
MAX_WIDTH = 3840  # what browsers still play
MAX_IN_ONE_ROW = 3


class ContactSheet:
    """A grid with one tile for each label. `size` is the largest picture's width and height."""

    def __init__(self, size: tuple[int, int], labels: Sequence[str], columns: int | None = None) -> None:
        if not columns:
            columns = len(labels) if len(labels) <= MAX_IN_ONE_ROW else math.ceil(math.sqrt(len(labels)))
        rows = math.ceil(len(labels) / columns)
        scale = min(math.ceil(MIN_TILE_WIDTH / size[0]), MAX_WIDTH / (columns * size[0]))
        width, height = _even(size[0] * scale), _even(size[1] * scale)
        band = _even(max(24, width / 16))  # the height of the label above a tile
        self._tile = width, height
        self.size = columns * width, rows * (band + height)
        self._sheet = Image.new("RGB", self.size)
        self._corners = []
        labels = [" ".join(label.splitlines()) for label in labels]
        draw = ImageDraw.Draw(self._sheet)
        font = ImageFont.load_default(band * 0.6)
        if (longest := max(draw.textlength(label, font) for label in labels)) > (room := width - band / 2):
            font = ImageFont.load_default(max(band * 0.6 * room / longest, 1))
        for index, label in enumerate(labels):
            row, column = divmod(index, columns)
            left = column * width
            top = row * (band + height)
            draw.text((left + band / 4, top + band / 2), label, fill="white", font=font, anchor="lm")
            self._corners.append((left, top + band))

    def show(self, pictures: Sequence[np.ndarray | None]) -> np.ndarray:
        """The sheet with these pictures in its tiles, as one frame. Each keeps its shape, and None leaves its tile."""
        for corner, pixels in zip(self._corners, pictures, strict=True):
            if pixels is not None:
                self._sheet.paste(ImageOps.pad(Image.fromarray(pixels), self._tile), corner)
        return np.asarray(self._sheet)


def _even(length: float) -> int:
    return max(2, int(length) // 2 * 2)
