"""Detects hard cuts as RIFE's authors do: by the structural similarity (SSIM) of two frames' thumbnails."""

import numpy as np
from PIL import Image

_THUMBNAIL = (32, 32)
_LEAST_SIMILARITY = 0.2  # of two frames in one shot
# SSIM's usual Gaussian window, and its two constants for values in [0, 1].
_WINDOW_RADIUS, _WINDOW_SIGMA = 5, 1.5
_C1, _C2 = 0.01**2, 0.03**2


def is_cut(earlier: np.ndarray, later: np.ndarray) -> bool:
    """Whether two neighbouring frames are too unlike to belong to one shot."""
    return _similarity(_thumbnail(earlier), _thumbnail(later)) < _LEAST_SIMILARITY


def _thumbnail(frame: np.ndarray) -> np.ndarray:
    # Averaged, not sampled: or a pan over fine texture, such as gravel, would look like a cut.
    return np.asarray(Image.fromarray(frame).resize(_THUMBNAIL, Image.Resampling.BOX)) / 255


def _similarity(a: np.ndarray, b: np.ndarray) -> float:
    """The mean SSIM of two images. Their colour axis counts as a third direction in space."""
    mean_a, mean_b = _local_mean(a), _local_mean(b)
    variances = _local_mean(a * a + b * b) - mean_a**2 - mean_b**2
    covariance = _local_mean(a * b) - mean_a * mean_b
    brightness = (2 * mean_a * mean_b + _C1) / (mean_a**2 + mean_b**2 + _C1)
    structure = (2 * covariance + _C2) / (variances + _C2)
    return float(np.mean(brightness * structure))


def _local_mean(values: np.ndarray) -> np.ndarray:
    """A Gaussian blur along every axis, with the edges repeated."""
    offsets = np.arange(-_WINDOW_RADIUS, _WINDOW_RADIUS + 1)
    window = np.exp(-(offsets**2) / (2 * _WINDOW_SIGMA**2))
    window /= window.sum()
    for axis, length in enumerate(values.shape):
        neighbours = np.arange(length)[:, None] + offsets
        values = np.tensordot(values.take(neighbours, axis, mode="clip"), window, (axis + 1, 0))
    return values
