"""Video Sparse Attention (arXiv 2505.13389): block-sparse attention over cubes of tokens.

The top-k cubes are computed in full. Coarse attention between the cubes' means is added, scaled by a learned gate.
"""

from math import ceil, prod

import torch
from torch import Tensor
from torch.nn import functional as F

from shared.attention.sparse.method import Attend, Method, best_blocks
from shared.attention.sparse.sparsity import CUBE, Grid
from shared.kernels.int8_attention.scheme import BLOCK


class Vsa(Method):
    """Makes each cube of tokens a block, and chooses the cubes whose means score best."""

    def arrange(self, grid: Grid) -> Tensor:
        """Orders the tokens cube by cube, with each cube's padding last."""
        padding = [amount for side in reversed(grid) for amount in (0, -side % CUBE)]
        tokens = F.pad(torch.arange(prod(grid)).view(grid), padding, value=-1)
        cubes = tokens.unfold(0, CUBE, CUBE).unfold(1, CUBE, CUBE).unfold(2, CUBE, CUBE).reshape(-1, BLOCK)
        padding_last = (cubes < 0).byte().argsort(dim=1, stable=True)
        return cubes.gather(1, padding_last).flatten()

    def prepare(self, k: Tensor, v: Tensor) -> Attend:
        keys, k_means, v_means = self.quantised(k, v)
        k_means *= k.shape[3] ** -0.5
        count = max(ceil(round(self.sparsity.density * len(self.sizes), 6)), 1)

        def attend(q: Tensor, offset: int, gate: Tensor | None = None) -> Tensor:
            """`gate` is learned and shaped like q. It scales the attention between the cubes' means."""
            scores = self.means(q, offset) @ k_means.mT
            out = self.attend_chosen(q, keys, best_blocks(scores, count))
            if gate is not None:
                coarse = (scores.softmax(3) @ v_means).transpose(1, 2)[:, :, None].to(out.dtype)
                out.unflatten(1, (-1, BLOCK)).addcmul_(gate.unflatten(1, (-1, BLOCK)), coarse)
            return out

        return attend
