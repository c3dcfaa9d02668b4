"""Copies from host memory to the device, and their synchronisation with the compute stream."""

from typing import Any

import torch
from torch import Tensor

from shared.memory.pinning import pinned_memory

Mark = Any  # a point in a stream's work: a CUDA event, or None on other devices


class Link:
    """Host-to-device copies, and waits on them. This base class is for synchronous devices, so it never waits."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def host_buffer(self, size: int) -> Tensor:
        """`size` zeroed bytes of the kind of RAM that uploads fastest."""
        return torch.zeros(size, dtype=torch.uint8, device="cpu")

    def upload(self, slot: Tensor, source: Tensor, after: Mark) -> Mark:
        """Copies `source` into `slot` once `after` is reached. Returns the mark of the copy's end."""
        slot.copy_(source)

    def compute_mark(self) -> Mark:
        """Marks the end of the computation that is queued so far."""
        return None

    def compute_waits(self, mark: Mark) -> None:
        """Makes later computation wait for the mark, without blocking the host."""

    def host_waits(self, mark: Mark) -> None:
        """Blocks the calling thread until the mark is reached."""

    def finish(self) -> None:
        """Blocks until all copies and computation are done."""


class CudaLink(Link):
    """Copies on a CUDA stream of its own, so that they overlap with computation."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._stream = torch.cuda.Stream(device)

    def host_buffer(self, size: int) -> Tensor:
        with torch.cuda.device(self.device):  # a new thread would pin through the first card, and take memory there
            return pinned_memory.buffer(size, self.device)

    def upload(self, slot: Tensor, source: Tensor, after: Mark) -> Mark:
        self._stream.wait_event(after)
        with torch.cuda.stream(self._stream):
            slot.copy_(source, non_blocking=True)
        return self._stream.record_event()

    def compute_mark(self) -> Mark:
        return torch.cuda.current_stream(self.device).record_event()

    def compute_waits(self, mark: Mark) -> None:
        torch.cuda.current_stream(self.device).wait_event(mark)

    def host_waits(self, mark: Mark) -> None:
        if mark is not None:
            mark.synchronize()

    def finish(self) -> None:
        torch.cuda.synchronize(self.device)


def link_to(device: torch.device) -> Link:
    return CudaLink(device) if device.type == "cuda" else Link(device)
