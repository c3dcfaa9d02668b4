"""Judges from the pixels alone whether a clip shows its prompt's colour and direction."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tools.demo.vocabulary import COLOURS, DIRECTIONS, PROMPTS

__all__ = ["PROMPTS", "Score", "score"]

LIT_LEVEL = 110  # of 255, about half way from the background's brightness to a shape's
MIN_AREA, MAX_AREA = 0.003, 0.3  # shares of the frame
MAX_TINT_ERROR = 0.35  # under half the distance between any two colours
MIN_COLOUR_SHARE = 0.8
MIN_SPEED = 0.5  # pixels a frame


@dataclass(frozen=True)
class Score:
    colour: bool
    direction: bool
    colour_share: float
    """The share of the shape's pixels that have the right colour, in the worst frame."""

    @property
    def passed(self) -> bool:
        return self.colour and self.direction


def score(frames: NDArray[np.uint8], prompt: str) -> Score:
    """Score frames [F, H, W, 3]. A frame without a shape fails both colour and direction."""
    if frames.dtype != np.uint8 or frames.ndim != 4 or frames.shape[-1] != 3:
        raise ValueError(f"expected uint8 frames [F, H, W, 3], got {frames.dtype} {list(frames.shape)}")
    colour, heading = COLOURS[_named(COLOURS, prompt)], DIRECTIONS[_named(DIRECTIONS, prompt)]
    lit = frames.max(axis=-1) > LIT_LEVEL
    if not all(MIN_AREA <= mask.mean() <= MAX_AREA for mask in lit):
        return Score(colour=False, direction=False, colour_share=0.0)
    share = min(_colour_share(frame[mask], colour) for frame, mask in zip(frames, lit, strict=True))
    centres = np.array([np.argwhere(mask).mean(axis=0)[::-1] for mask in lit])
    return Score(colour=share >= MIN_COLOUR_SHARE, direction=_moves_along(centres, heading), colour_share=share)


def _named(choices: Iterable[str], prompt: str) -> str:
    words = re.findall(r"[a-z]+", prompt.lower())
    found = [choice for choice in choices if choice in words]
    if len(found) != 1:
        raise ValueError(f'prompt "{prompt}" must name exactly one of: {", ".join(choices)}')
    return found[0]


def _colour_share(pixels: NDArray[np.uint8], colour: tuple[int, int, int]) -> float:
    # Dividing out the brightness lets soft edges count.
    tints = pixels / pixels.max(axis=-1, keepdims=True)
    errors = np.linalg.norm(tints - np.array(colour) / max(colour), axis=-1)
    return float((errors < MAX_TINT_ERROR).mean())


def _moves_along(centres: NDArray[np.float64], heading: tuple[int, int]) -> bool:
    """Whether the shape's centre moves along `heading` in each half of the clip, so that one jump does not count."""
    if len(centres) < 3:
        return False
    x, y = heading
    velocities = [half.mean(axis=0) for half in np.array_split(np.diff(centres, axis=0), 2)]
    return all(dx * x + dy * y >= max(MIN_SPEED, 2 * abs(dx * y - dy * x)) for dx, dy in velocities)
