"""The way from host memory to the device, and the order of work along it."""

from typing import Any

import torch
from torch import Tensor

from shared.memory.pinning import pinned_memory

Mark = Any  # a point in a stream's work


class Link:
    """For devices whose copies are over when they return: there is nothing to wait for."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def host_buffer(self, size: int) -> Tensor:
        return torch.zeros(size, dtype=torch.uint8, device="cpu")

    def upload(self, slot: Tensor, source: Tensor, after: Mark) -> Mark:
        slot.copy_(source)

    def compute_mark(self) -> Mark:
        return None

    def compute_waits(self, mark: Mark) -> None:
        pass

    def host_waits(self, mark: Mark) -> None:
        pass

    def finish(self) -> None:
        pass


class CudaLink(Link):
    """Copies run on a stream of their own, behind the compute."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._stream = torch.cuda.Stream(device)

    def host_buffer(self, size: int) -> Tensor:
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
