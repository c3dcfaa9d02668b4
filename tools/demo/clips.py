"""Procedural clips of one moving shape, drawn from distance functions."""

import math
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tools.demo.vocabulary import COLOURS, DIRECTIONS, SCENES, SHAPES

SIZE, FRAMES = 128, 17
GROUND = (18, 18, 24)
MIN_RADIUS, MAX_RADIUS = 14.0, 22.0
REACH = 1.2  # how far any shape extends from its centre, in radii
SPEED = 2.0  # pixels a frame: one latent pixel per latent frame; slow enough for three chained clips
EDGE_WIDTH = 1.5

Placement = Literal["inside", "anywhere", "crossing"]


class ClipPainter:
    """Draws random training clips on the device.

    Drawing copies nothing from the host, so a CUDA graph can capture it.
    """

    def __init__(self, device: torch.device, size: int = SIZE, frames: int = FRAMES) -> None:
        self.device, self.size, self.frames = device, size, frames
        self.colours = torch.tensor([COLOURS[colour] for colour, _, _ in SCENES], device=device) / 127.5 - 1
        self.shapes = torch.tensor([SHAPES.index(shape) for _, shape, _ in SCENES], device=device)
        self.headings = torch.tensor([DIRECTIONS[direction] for _, _, direction in SCENES], device=device).float()
        self.ground = torch.tensor(GROUND, device=device) / 127.5 - 1

    def draw(self, scenes: Tensor, placement: Placement = "inside") -> Tensor:
        """Random clips [B, 3, F, H, W] in [-1, 1] for indices into `PROMPTS`.

        `placement` is one of:
        - "inside": the shape stays wholly within the picture.
        - "anywhere": it starts anywhere, even just past the edge that it leaves by.
        - "crossing": it is within the picture in the middle frame, which suits small crops.
        """
        size_draw, along_draw, across_draw = torch.rand(3, len(scenes), 1, device=self.device)
        radius = MIN_RADIUS + (MAX_RADIUS - MIN_RADIUS) * size_draw
        half, travel, reach = self.size / 2, SPEED * (self.frames - 1), REACH * radius
        if placement == "inside":
            along = reach - half + along_draw * (self.size - 2 * reach - travel)
            across = (2 * across_draw - 1) * (half - reach)
        elif placement == "anywhere":
            along = along_draw * (self.size + reach) - half
            across = (2 * across_draw - 1) * half
        else:
            along = (2 * along_draw - 1) * half - travel / 2
            across = (2 * across_draw - 1) * half
        heading = self.headings[scenes]
        return self._paint(scenes, half + along * heading + across * heading.flip(-1), radius)

    def _paint(self, scenes: Tensor, start: Tensor, radius: Tensor) -> Tensor:
        time = torch.arange(self.frames, device=self.device)
        pixels = torch.arange(self.size, device=self.device) + 0.5
        centres = start[:, :, None] + SPEED * self.headings[scenes][:, :, None] * time
        x = pixels - centres[:, 0, :, None, None]
        y = pixels[:, None] - centres[:, 1, :, None, None]
        distance = _signed_distance(self.shapes[scenes].view(-1, 1, 1, 1), x, y, radius.view(-1, 1, 1, 1))
        cover = (0.5 - distance / EDGE_WIDTH).clamp(0, 1)[:, None]
        ground = self.ground.view(1, 3, 1, 1, 1)
        return ground + cover * (self.colours[scenes].view(-1, 3, 1, 1, 1) - ground)


def _signed_distance(shape: Tensor, x: Tensor, y: Tensor, radius: Tensor) -> Tensor:
    circle = (x * x + y * y).sqrt() - radius
    square = torch.maximum(x.abs(), y.abs()) - 0.9 * radius
    triangle = torch.maximum(x.abs() * math.sqrt(0.75) - y / 2, y) - REACH / 2 * radius
    return torch.where(
        shape == SHAPES.index("circle"), circle, torch.where(shape == SHAPES.index("square"), square, triangle)
    )


def to_frames(clips: Tensor) -> NDArray[np.uint8]:
    """Clips [B, 3, F, H, W] in [-1, 1] as uint8 [B, F, H, W, 3]."""
    return ((clips.float().clamp(-1, 1) + 1) * 127.5).round().byte().permute(0, 2, 3, 4, 1).cpu().numpy()
