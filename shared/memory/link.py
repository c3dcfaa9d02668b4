"""The way from host memory to the device, and the order of work along it."""

import weakref
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

PAGE = 4096
Mark = Any  # a point in a stream's work


class Link:
    """For devices whose copies are over when they return: there is nothing to wait for."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.pinning_failed = False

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
        # Registered by hand: PyTorch's pinned allocator would round a 335 MiB block up to 512.
        whole = np.empty(size + 2 * PAGE, np.uint8)
        buffer = torch.from_numpy(whole[-whole.ctypes.data % PAGE :][:size]).zero_()  # faults its pages in parallel
        if self.pinning_failed:
            return buffer
        if int(torch.cuda.cudart().cudaHostRegister(buffer.data_ptr(), size, 0)) == 0:
            weakref.finalize(buffer, _unpin, buffer.data_ptr(), whole).atexit = False
        else:
            self.pinning_failed = True
            with suppress(RuntimeError):  # the next launch reports the pending error, and so clears it
                torch.ones(1, device=self.device).add_(1)
        return buffer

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


def _unpin(address: int, memory: np.ndarray) -> None:
    """Takes `memory` only to keep it allocated until now."""
    torch.cuda.cudart().cudaHostUnregister(address)


def link_to(device: torch.device) -> Link:
    return CudaLink(device) if device.type == "cuda" else Link(device)
