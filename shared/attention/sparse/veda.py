"""Veda (arXiv 2605.30325): each tile of 128 video tokens attends to the tiles that a trained predictor ranks best.

A tile is a box of frames, rows and columns. Tokens that come before the video see everything, and are seen by all.
"""

from math import ceil, inf, prod
from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor
from torch.nn import functional as F

from shared.attention.sparse.method import Attend, Method
from shared.attention.sparse.sparsity import TILE, USUAL_TILE, Grid, Sparsity
from shared.kernels.int8_attention.scheme import BLOCK


class Predictor(NamedTuple):
    """The matrices that embed a tile's mean, maximum and minimum. Each is fp32 [heads, 3 * width, width]."""

    q: Tensor
    k: Tensor


class Veda(Method):
    """Veda for the heads that share one shape of tile. A tile is two blocks, or one if it is at most half full.

    A padded slot must hold a copy of its block's first token, as `order` gives. It then changes no maximum or minimum.
    """

    def __init__(
        self, sparsity: Sparsity, grid: Grid, device: torch.device, tile: Grid = USUAL_TILE, leading: int = 0
    ) -> None:
        """`leading` is the number of tokens before the video's."""
        halves = _tiles(grid, tile, first=leading).view(-1, BLOCK)
        is_used = halves[:, 0] >= 0
        before = F.pad(torch.arange(leading), (0, -leading % BLOCK), value=-1).view(-1, BLOCK)
        self._blocks = torch.cat((before, halves[is_used]))
        super().__init__(sparsity, (1, 1, leading + prod(grid)), device)
        self.order = torch.where(self._blocks >= 0, self._blocks, self._blocks[:, :1]).flatten().to(device)

        tiles = len(halves) // 2
        self._leading_blocks = len(before)
        self._tile_of_block = torch.arange(tiles).repeat_interleave(2)[is_used].to(device)
        # Each tile's two blocks and their shares of its tokens. An empty half points at the other, with no share.
        self._halves = (len(before) + is_used.cumsum(0) - 1).view(tiles, 2).to(device)
        counts = (halves >= 0).sum(1).view(tiles, 2, 1)
        self._shares = (counts / counts.sum(1, keepdim=True)).to(device)
        kept = kept_tiles(sparsity.density, prod(grid), tiles)
        self._is_kept = (torch.arange(int(kept.max())) < kept[:, None]).to(device)  # [tiles, ranks]

    def arrange(self, grid: Grid) -> Tensor:
        return self._blocks.flatten()

    def prepare(self, k: Tensor, v: Tensor, predictor: Predictor | None = None) -> Attend:
        """Without a predictor, tiles are ranked by their means alone."""
        keys, k_means, _ = self.quantised(k, v)
        k_tiles = self._embedded(k, k_means, predictor.k if predictor else None)

        def attend(q: Tensor, offset: int) -> Tensor:
            assert q.shape[1] == len(self.sizes) * BLOCK, "the queries must come all at once"
            q_tiles = self._embedded(q, self._exact_means(q), predictor.q if predictor else None)
            return self.attend_chosen(q, keys, self._chosen(q_tiles @ k_tiles.mT))

        return attend

    def _exact_means(self, x: Tensor) -> Tensor:
        """As `means`, but never rounded to 16 bits, which would change the ranks."""
        blocks = x.unflatten(1, (-1, BLOCK))
        sizes = self.sizes[:, None, None]
        sums = blocks.sum(2, dtype=torch.float32) - (BLOCK - sizes) * blocks[:, :, 0].float()
        return (sums / sizes).transpose(1, 2)

    def _embedded(self, x: Tensor, block_means: Tensor, matrix: Tensor | None) -> Tensor:
        """Each tile's embedding, as fp32 [batch, heads, tiles, width]."""
        means = (block_means[:, :, self._halves] * self._shares).sum(3)
        if matrix is None:
            return means
        lowest, highest = (
            one.transpose(1, 2)[:, :, self._halves] for one in x.unflatten(1, (-1, BLOCK)).aminmax(dim=2)
        )
        return means + torch.cat((means, highest.amax(3), lowest.amin(3)), 3) @ matrix

    def _chosen(self, scores: Tensor) -> Tensor:
        """The pairs of blocks to compute, from the scores of pairs of tiles. A tile always keeps itself."""
        scores.diagonal(0, 2, 3).fill_(inf)
        best = scores.topk(self._is_kept.shape[1]).indices
        tiles = torch.zeros_like(scores, dtype=torch.bool).scatter_(3, best, self._is_kept.expand_as(best))
        blocks = tiles.index_select(2, self._tile_of_block).index_select(3, self._tile_of_block)
        return F.pad(blocks, (self._leading_blocks, 0, self._leading_blocks, 0), value=True)


def kept_tiles(density: float, tokens: int, tiles: int) -> Tensor:
    """How many key tiles each query tile keeps.

    The budget is that share of the work on unpadded tiles. Its fraction is spread evenly over the query tiles.
    """
    budget = tiles if density >= 1 else density * ceil(tokens / TILE) ** 2 / tiles
    whole = max(int(budget), 1)
    fraction = round(max(budget - whole, 0), 12)
    extra = (torch.arange(tiles + 1, dtype=torch.float64) * fraction).floor().diff().long()
    return (whole + extra).clamp(max=tiles)


def _tiles(grid: Grid, tile: Grid, first: int) -> Tensor:
    """The tokens [tiles, 128], numbered from `first`. Time runs fastest among tiles, and padding, -1, comes last."""
    padding = [amount for side, edge in zip(grid[::-1], tile[::-1], strict=True) for amount in (0, -side % edge)]
    tokens = F.pad(first + torch.arange(prod(grid)).view(grid), padding, value=-1)
    tiles = rearrange(tokens, "(f t) (h y) (w x) -> (h w f) (t y x)", t=tile[0], y=tile[1], x=tile[2])
    return tiles.gather(1, (tiles < 0).byte().argsort(dim=1, stable=True))
