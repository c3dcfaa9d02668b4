"""Rotary position embedding (RoPE) on the grid of frames, rows and columns."""

from math import tau

import torch
from torch import Tensor

RIFLEX_PAIR = 5  # the index of the temporal frequency that makes Wan's videos repeat (RIFLEx's k = 6)
RIFLEX_SHARE = 0.9  # RIFLEx lowers that frequency until the video spans at most this fraction of its period


def frequencies(width: int) -> Tensor:
    """The angle per position, in fp64, for each pair of `width` channels."""
    return 10000.0 ** (torch.arange(0, width, 2, dtype=torch.float64, device="cpu") / -width)


def rope_table(grid: tuple[int, int, int], head_width: int, device: torch.device, riflex: bool = False) -> Tensor:
    """Every token's rotation: [tokens, pairs, (cos, sin)]. A head's pairs are divided among the three axes.

    Angles are computed in fp64 on the CPU, as not every GPU has that type.
    """
    spatial = 2 * (head_width // 6)
    axes = []
    for axis, width in enumerate((head_width - 2 * spatial, spatial, spatial)):
        rates = frequencies(width)
        if riflex and axis == 0:  # RIFLEx, arXiv 2502.15894
            rates[RIFLEX_PAIR].clamp_(max=RIFLEX_SHARE * tau / grid[0])
        angles = torch.outer(torch.arange(grid[axis], dtype=torch.float64, device="cpu"), rates)
        table = torch.stack((angles.cos(), angles.sin()), -1).float().to(device)
        shape = [size if index == axis else 1 for index, size in enumerate(grid)]
        axes.append(table.view(*shape, width // 2, 2).expand(*grid, width // 2, 2))
    return torch.cat(axes, 3).flatten(0, 2)
