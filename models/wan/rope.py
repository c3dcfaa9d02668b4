"""Rotary positions on the frame, row and column grid."""

from math import tau

import torch
from torch import Tensor

RIFLEX_PAIR = 5  # the frequency with which Wan's videos repeat: k = 6, as RIFLEx's authors found
RIFLEX_SHARE = 0.9  # of its period, which the whole video must stay within


def frequencies(width: int) -> Tensor:
    return 10000.0 ** (torch.arange(0, width, 2, dtype=torch.float64, device="cpu") / -width)


def rope_table(grid: tuple[int, int, int], head_width: int, device: torch.device, riflex: bool = False) -> Tensor:
    """[tokens, pairs, (cos, sin)]. Angles are taken in fp64 on the CPU, as not every GPU has it."""
    spatial = 2 * (head_width // 6)
    axes = []
    for axis, width in enumerate((head_width - 2 * spatial, spatial, spatial)):
        rates = frequencies(width)
        if riflex and axis == 0:  # arXiv 2502.15894
            rates[RIFLEX_PAIR].clamp_(max=RIFLEX_SHARE * tau / grid[0])
        angles = torch.outer(torch.arange(grid[axis], dtype=torch.float64, device="cpu"), rates)
        table = torch.stack((angles.cos(), angles.sin()), -1).float().to(device)
        shape = [size if index == axis else 1 for index, size in enumerate(grid)]
        axes.append(table.view(*shape, width // 2, 2).expand(*grid, width // 2, 2))
    return torch.cat(axes, 3).flatten(0, 2)
