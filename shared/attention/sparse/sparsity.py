"""How sparse a job's attention is."""

from dataclasses import dataclass
from itertools import product
from math import prod

from shared.attention.sparse.vdn_windows import segments_of

Grid = tuple[int, int, int]  # frames, rows and columns of tokens

CUBE = 4  # tokens along each edge of a block of vsa
TILE = 128  # tokens in a tile of veda
USUAL_TILE = 4, 4, 8  # its shape, where no predictor plans another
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
    """The length of the token stream, including the padding with which vsa, veda and vdn fill their blocks."""
    if mode == "vdn":
        return segments_of(grid)[-1].slots.stop
    if mode == "veda":
        return tiled_slots(grid, USUAL_TILE)
    if mode != "vsa":
        return prod(grid)
    return prod(side + -side % CUBE for side in grid)


def tiled_slots(grid: Grid, tile: Grid) -> int:
    """The slots that veda's tiles of that shape take. One that is at most half full takes half of its 128."""
    edges = [[min(edge, side - start) for start in range(0, side, edge)] for side, edge in zip(grid, tile, strict=True)]
    return sum(TILE if 2 * prod(box) > TILE else TILE // 2 for box in product(*edges))
