"""Radial Attention (arXiv 2506.19852): one fixed mask, whose band narrows with the distance between frames."""

from functools import cache
from itertools import product

import torch
from torch import Tensor
from torch.nn import functional as F

from shared.attention.sparse.method import Attend, Method, blocks_of
from shared.attention.sparse.sparsity import Grid, Sparsity
from shared.kernels.int8_attention.scheme import BLOCK

TILE = 128  # the side of the method's own blocks


class Radial(Method):
    def __init__(self, sparsity: Sparsity, grid: Grid, device: torch.device) -> None:
        super().__init__(sparsity, grid, device)
        tiles, blocks = radial_mask(grid[0], grid[1] * grid[2], sparsity.decay), torch.arange(len(self.sizes))
        self._chosen = tiles[blocks[:, None] * BLOCK // TILE, blocks * BLOCK // TILE].to(device)

    def prepare(self, k: Tensor, v: Tensor) -> Attend:
        keys = self.quantised(k, v)[0]
        return lambda q, offset: self.attend_chosen(q, keys, self._chosen[blocks_of(q, offset)])


def radial_mask(frames: int, tokens: int, decay: float) -> Tensor:
    """Over tiles, for frames of so many tokens."""
    mask, band = torch.zeros(2 * [-(-frames * tokens // TILE)], dtype=torch.bool), cache(_band)
    for query, key in product(range(frames), repeat=2):
        distance = abs(query - key)
        reach = 2 ** tokens.bit_length() / 2 ** distance.bit_length()
        if distance <= 1 or key == 0:
            width = tokens
        elif reach >= TILE or distance % int(TILE / reach) == 0:
            width = int(max(decay * reach, TILE))
        else:
            continue
        (top, down), (left, across) = divmod(query * tokens, TILE), divmod(key * tokens, TILE)
        kept = band(tokens, width, down, across)
        mask[top : top + kept.shape[0], left : left + kept.shape[1]] |= kept
    return mask


def _band(tokens: int, width: int, down: int, across: int) -> Tensor:
    """The tiles kept for a pair of frames that begins `down` and `across` into its first tile.

    A column is heavy by the rows that the frame has in a tile, not by all 128, so that any size of frame works.
    """
    starts, keys = torch.arange(-down, tokens, TILE)[:, None], torch.arange(tokens)
    first, end = starts.clamp(min=0), (starts + TILE).clamp(max=tokens)
    rows_on = torch.minimum(end, keys + width + 1) - torch.maximum(first, keys - width)

    def in_each_tile(columns: Tensor) -> Tensor:
        return F.pad(columns, (across, -(across + tokens) % TILE)).unflatten(1, (-1, TILE)).sum(2)

    return 5 * in_each_tile(3 * rows_on > end - first) > 3 * in_each_tile(rows_on > 0)
