"""Keeping a clip's colours from jumping where it carries on from another."""

from collections.abc import Iterable, Iterator

import numpy as np

FLAT = 8.0  # levels added to both spreads, so that the noise in a flat channel sets no gain


def matched(frames: Iterable[np.ndarray], before: np.ndarray, strength: float) -> Iterator[np.ndarray]:
    """Gives the first of the uint8 frames each channel's mean and spread in `before`, and the rest the same change.

    One change for all leaves the clip its own changes of light.
    """
    table = None
    for frame in frames:
        if table is None:
            table = _table(frame, before, strength)
        yield table[frame, np.arange(3)]


def _table(frame: np.ndarray, before: np.ndarray, strength: float) -> np.ndarray:
    levels, axes = np.arange(256.0)[:, None], (0, 1)
    wanted = (levels - frame.mean(axes)) * (before.std(axes) + FLAT) / (frame.std(axes) + FLAT) + before.mean(axes)
    table: np.ndarray = (levels + strength * (wanted - levels)).round().clip(0, 255).astype(np.uint8)
    return table
