"""The softmax half of VDN: a frame attends to the frames of its window, and to the first and last frame.

Those two frames, and any tokens before the video's, see everything and are seen by all. What lies outside a window
reaches it through a linear branch with weights of its own, which belongs to the model.
"""

from math import prod

import torch
from torch import Tensor
from torch.nn import functional as F

from shared.attention.sparse.method import Attend, Method, blocks_of
from shared.attention.sparse.sparsity import Grid, Sparsity
from shared.attention.sparse.vdn_windows import segments_of
from shared.kernels.int8_attention.scheme import BLOCK


class Vdn(Method):
    """Pads each segment to whole blocks, so that the mask of blocks is exactly the mask of tokens."""

    def __init__(self, sparsity: Sparsity, grid: Grid, device: torch.device, leading: int = 0) -> None:
        """`leading` is the number of tokens before the video's."""
        self.segments = segments = segments_of(grid, leading)
        super().__init__(sparsity, (1, 1, leading + prod(grid)), device)
        sees = torch.tensor([[query.sees(key) for key in segments] for query in segments])
        blocks = torch.tensor([len(segment.slots) // BLOCK for segment in segments])
        self._chosen = sees.repeat_interleave(blocks, 0).repeat_interleave(blocks, 1).to(device)

    def arrange(self, grid: Grid) -> Tensor:
        tokens = (torch.arange(segment.tokens.start, segment.tokens.stop) for segment in self.segments)
        return torch.cat([F.pad(own, (0, -len(own) % BLOCK), value=-1) for own in tokens])

    def prepare(self, k: Tensor, v: Tensor) -> Attend:
        keys = self.quantised(k, v)[0]
        return lambda q, offset: self.attend_chosen(q, keys, self._chosen[blocks_of(q, offset)])
