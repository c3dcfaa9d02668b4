"""Rotary positions on the frame, row and column grid."""

import torch
from torch import Tensor


def frequencies(width: int) -> Tensor:
    return 10000.0 ** (torch.arange(0, width, 2, dtype=torch.float64, device="cpu") / -width)


def rope_table(grid: tuple[int, int, int], head_width: int, device: torch.device) -> Tensor:
    """[tokens, pairs, (cos, sin)]. Angles are taken in fp64 on the CPU, as not every GPU has it."""
    spatial = 2 * (head_width // 6)
    axes = []
    for axis, width in enumerate((head_width - 2 * spatial, spatial, spatial)):
        angles = torch.outer(torch.arange(grid[axis], dtype=torch.float64, device="cpu"), frequencies(width))
        table = torch.stack((angles.cos(), angles.sin()), -1).float().to(device)
        shape = [size if index == axis else 1 for index, size in enumerate(grid)]
        axes.append(table.view(*shape, width // 2, 2).expand(*grid, width // 2, 2))
    return torch.cat(axes, 3).flatten(0, 2)
