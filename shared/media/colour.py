"""Colour matching, which keeps a clip's colours from jumping where it continues another."""

from collections.abc import Iterable, Iterator

import numpy as np

FLAT = 8.0  # added to both standard deviations, so that noise in a nearly flat channel causes no large gain


def matched(frames: Iterable[np.ndarray], before: np.ndarray, strength: float) -> Iterator[np.ndarray]:
    """Corrects uint8 frames so that the first has, in each channel, the mean and standard deviation of `before`.

    `before` is the frame to match. `strength` blends from no correction (0) to the full one (1).
    All frames get the same correction, so the clip keeps its own changes of light.
    """
    table = None
    for frame in frames:
        if table is None:
            table = _table(frame, before, strength)
        yield table[frame, np.arange(3)]


def _table(frame: np.ndarray, before: np.ndarray, strength: float) -> np.ndarray:
    """The correction as a lookup table of [256 levels, 3 channels]."""
    levels = np.arange(256.0)[:, None]
    pixels = (0, 1)  # the axes to average over
    centred = levels - frame.mean(pixels)
    wanted = centred * (before.std(pixels) + FLAT) / (frame.std(pixels) + FLAT) + before.mean(pixels)
    table: np.ndarray = (levels + strength * (wanted - levels)).round().clip(0, 255).astype(np.uint8)
    return table
