"""Sol-Attn (arXiv 2607.24027): block-sparse attention that approximates the blocks which it skips.

Key blocks that score above a threshold are computed in full. The others are represented by their mean K and V.
"""

from math import ceil, inf, prod
from statistics import NormalDist

import torch
from torch import Tensor

from shared.attention.sparse.method import Attend, Method
from shared.attention.sparse.sparsity import Grid, Sparsity
from shared.kernels.int8_attention.scheme import BLOCK, LOG2_E


class Sol(Method):
    """Chooses the key blocks whose score passes a threshold, and always a query block's own and its two neighbours."""

    def __init__(self, sparsity: Sparsity, grid: Grid, device: torch.device) -> None:
        super().__init__(sparsity, grid, device)
        # The threshold, in standard deviations: normally distributed scores pass it at the wanted density.
        self._tau = -NormalDist().inv_cdf(sparsity.density) if sparsity.density < 1 else -inf

    def arrange(self, grid: Grid) -> Tensor | None:
        """Orders the tokens along a Morton curve, so that a block is compact in space and time."""
        frame, row, column = torch.meshgrid(*map(torch.arange, grid), indexing="ij")
        code = torch.zeros(grid, dtype=torch.int64)
        for bit in range(max(grid).bit_length()):
            for place, axis in enumerate((column, row, frame)):
                code |= ((axis >> bit) & 1) << (3 * bit + place)
        return code.flatten().argsort()

    def prepare(self, k: Tensor, v: Tensor) -> Attend:
        keys, k_means, v_means = self.quantised(k, v)
        keys = self.kernels.with_means(keys, k_means.transpose(1, 2), v_means.transpose(1, 2))
        centred = (k_means - k_means.mean(2, keepdim=True)) * (LOG2_E * k.shape[3] ** -0.5)
        variance = centred.square().mean(2, keepdim=True)

        def attend(q: Tensor, offset: int) -> Tensor:
            q_means = self.means(q, offset)
            deviation = ((q_means.square() * variance).sum(3, keepdim=True) + 1e-6).sqrt()
            chosen = q_means / deviation @ centred.mT > self._tau
            for neighbour in (-1, 0, 1):
                chosen.diagonal(offset // BLOCK + neighbour, 2, 3).fill_(True)
            self._add_exact_blocks(chosen, offset // BLOCK)
            return self.attend_chosen(q, keys, chosen)

        return attend

    def _add_exact_blocks(self, chosen: Tensor, first: int) -> None:
        """Marks any further pairs of blocks that are never approximated. The queries start at block `first`."""


class SolInOrder(Sol):
    """Sol for a sequence that keeps its order. The tokens before the video's are exact, as queries and as keys."""

    def __init__(self, sparsity: Sparsity, grid: Grid, device: torch.device, leading: int) -> None:
        super().__init__(sparsity, (1, 1, leading + prod(grid)), device)
        self._exact_blocks = ceil(leading / BLOCK)

    def arrange(self, grid: Grid) -> None:
        return None

    def _add_exact_blocks(self, chosen: Tensor, first: int) -> None:
        chosen[..., : self._exact_blocks] = True
        chosen[:, :, : max(self._exact_blocks - first, 0)] = True
