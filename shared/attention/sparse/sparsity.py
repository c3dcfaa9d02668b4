"""How sparse a job's attention is."""

from dataclasses import dataclass
from math import prod

Grid = tuple[int, int, int]  # frames, rows and columns of tokens

CUBE = 4  # tokens along each edge of a block of vsa
LINEAR_PIECE = 4096  # tokens that the linear branch of sla works on at one time
MOST_TOKENS = 64 * (2**15 - 1)  # the kernel's block indices are int16
WIDEST_HEAD = 128


@dataclass(frozen=True)
class Sparsity:
    """A job's settings for sparse attention."""

    mode: str
    density: float = 0.2  # the share of blocks to aim for
    decay: float = 0.2  # scales the width of radial's band; radial ignores `density`
    dense_steps: int = 0  # the first steps, which use dense attention
    dense_layers: int = 0  # likewise the first layers


def slots(mode: str | None, grid: Grid) -> int:
    """The length of the token stream, including the padding with which vsa fills the cubes at the borders."""
    if mode != "vsa":
        return prod(grid)
    return prod(side + -side % CUBE for side in grid)
