"""How sparse a job's attention is."""

from dataclasses import dataclass
from math import prod

Grid = tuple[int, int, int]  # frames, rows and columns of tokens

CUBE = 4  # tokens along each edge of a block of vsa
MOST_TOKENS = 64 * (2**15 - 1)  # the kernel lists blocks in 16 bits
WIDEST_HEAD = 128


@dataclass(frozen=True)
class Sparsity:
    mode: str
    density: float = 0.2  # the share of blocks to aim for
    decay: float = 0.2  # radial's band, which has no other control of its density
    dense_steps: int = 0
    dense_layers: int = 0


def slots(mode: str | None, grid: Grid) -> int:
    """The length of the token stream: vsa pads the cubes at the borders."""
    return prod(-(-side // CUBE) * CUBE for side in grid) if mode == "vsa" else prod(grid)
