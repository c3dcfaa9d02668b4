"""Fast copies of mapped weights to a card."""

import torch
from torch import Tensor

from shared.memory.link import Link, Mark

PIECE = 16 * 2**20  # bytes


class Uploader:
    """Copies a tensor to the device in pieces, through two pinned buffers.

    A direct copy from a mapped file runs at a tenth of the bus's speed, because one driver thread handles every
    page fault. Here all of PyTorch's threads fill one buffer while the card reads the other.
    """

    def __init__(self, link: Link) -> None:
        self._link = link
        self._memory: Tensor | None = None
        self._last_reads: list[Mark] = [None, None]  # for each buffer, the event after which it may be refilled
        self._turn = 0  # the buffer that was filled last

    def __call__(self, tensor: Tensor) -> Tensor:
        if tensor.nbytes < PIECE // 16 or not tensor.is_contiguous():
            return tensor.to(self._link.device)
        if self._memory is None:
            with torch.inference_mode(False):  # later calls may write to it outside inference mode
                self._memory = self._link.host_buffer(2 * PIECE)
        buffers = self._memory.split(PIECE)
        out = torch.empty(tensor.shape, dtype=tensor.dtype, device=self._link.device)
        sources = tensor.view(-1).view(torch.uint8).split(PIECE)
        targets = out.view(-1).view(torch.uint8).split(PIECE)
        for source, target in zip(sources, targets, strict=True):
            self._turn = 1 - self._turn
            self._link.host_waits(self._last_reads[self._turn])
            staged = buffers[self._turn][: len(source)].copy_(source)
            target.copy_(staged, non_blocking=True)
            self._last_reads[self._turn] = self._link.compute_mark()
        return out

    def release(self) -> None:
        """Frees the pinned buffers. The memory plan does not allow for them while blocks stream."""
        for read in self._last_reads:
            self._link.host_waits(read)
        self._memory = None
