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
    """Chooses blocks by position alone, so the mask is built once."""

    def __init__(self, sparsity: Sparsity, grid: Grid, device: torch.device) -> None:
        super().__init__(sparsity, grid, device)
        frames, rows, columns = grid
        tiles = radial_mask(frames, rows * columns, sparsity.decay)
        tile_of_block = torch.arange(len(self.sizes)) * BLOCK // TILE
        self._chosen = tiles[tile_of_block[:, None], tile_of_block].to(device)

    def prepare(self, k: Tensor, v: Tensor) -> Attend:
        keys = self.quantised(k, v)[0]
        return lambda q, offset: self.attend_chosen(q, keys, self._chosen[blocks_of(q, offset)])


def radial_mask(frames: int, tokens: int, decay: float) -> Tensor:
    """The boolean mask over [query tiles, key tiles], for `frames` frames of `tokens` tokens each."""
    tiles = (frames * tokens + TILE - 1) // TILE
    mask = torch.zeros(tiles, tiles, dtype=torch.bool)
    band = cache(_band)
    for query_frame, key_frame in product(range(frames), repeat=2):
        distance = abs(query_frame - key_frame)
        # The band halves each time that the distance doubles. Once it is under a tile, whole frames are skipped.
        reach = 2 ** tokens.bit_length() / 2 ** distance.bit_length()
        if distance <= 1 or key_frame == 0:
            width = tokens
        elif reach >= TILE or distance % int(TILE / reach) == 0:
            width = int(max(decay * reach, TILE))
        else:
            continue
        top, down = divmod(query_frame * tokens, TILE)
        left, across = divmod(key_frame * tokens, TILE)
        kept = band(tokens, width, down, across)
        mask[top : top + kept.shape[0], left : left + kept.shape[1]] |= kept
    return mask


def _band(tokens: int, width: int, down: int, across: int) -> Tensor:
    """The tiles kept for one pair of frames, which begins `down` rows and `across` columns into its first tile.

    A column of a tile is dense if over a third of its rows lie in the band. Only the frame's own rows count, not all
    128, so that any frame size works. A tile is kept if over 3/5 of the columns that touch the band are dense.
    """
    tile_starts = torch.arange(-down, tokens, TILE)[:, None]
    keys = torch.arange(tokens)
    first_row = tile_starts.clamp(min=0)
    end_row = (tile_starts + TILE).clamp(max=tokens)
    rows_in_band = torch.minimum(end_row, keys + width + 1) - torch.maximum(first_row, keys - width)

    def count_per_tile(columns: Tensor) -> Tensor:
        return F.pad(columns, (across, -(across + tokens) % TILE)).unflatten(1, (-1, TILE)).sum(2)

    dense_columns = count_per_tile(3 * rows_in_band > end_row - first_row)
    touching_columns = count_per_tile(rows_in_band > 0)
    return 5 * dense_columns > 3 * touching_columns
