"""Pinned (page-locked) RAM, which a card can read while it computes. The system limits how much a process gets."""

import weakref
from contextlib import suppress
from math import inf

import numpy as np
import torch
from torch import Tensor

from shared.errors import UserError

PAGE = 4096
KEPT_AFTER_REFUSAL = 0.75  # the share to keep pinned after a refusal: the driver needs pinned memory too


class PinningRefused(torch.OutOfMemoryError):
    """The driver refused to pin more memory. Its error has been cleared, so the GPU can still be used."""


def ordinary_buffer(size: int) -> Tensor:
    """A buffer of unpinned RAM. On Windows this fails once programs have committed all RAM and the page file.

    NumPy allocates it, because it asks Linux for huge pages. Those are much quicker to touch, to pin and to free.
    """
    try:
        return torch.from_numpy(np.empty(size, np.uint8))
    except MemoryError as error:
        raise UserError(
            "The system has no more RAM for the model's weights. Close other programs, plan for less with --ram, or "
            "enlarge the page file."
        ) from error


class PinnedMemory:
    """Hands out pinned buffers, and counts the bytes that are pinned."""

    def __init__(self) -> None:
        self.planned_limit: int | None = None  # the most bytes to pin, from the running job's budget
        self.learned_limit: int | None = None  # the most bytes to pin, set once the driver has refused
        self.peak_bytes = 0
        self._sizes: dict[int, int] = {}  # by address

    @property
    def bytes(self) -> int:
        return sum(self._sizes.values())

    def buffer(self, size: int, device: torch.device) -> Tensor:
        """A zeroed buffer that stays pinned until it is garbage collected.

        If it would exceed either limit, it is left unpinned, and the GPU reads it more slowly.
        """
        memory = ordinary_buffer(size + 2 * PAGE).numpy()
        start = -memory.ctypes.data % PAGE  # the first page boundary
        buffer = torch.from_numpy(memory[start : start + size]).zero_()  # touches its pages, on all of torch's threads
        limits = [limit for limit in (self.planned_limit, self.learned_limit) if limit is not None]
        if self.bytes + size > min(limits, default=inf):
            return buffer
        # Registered by hand: PyTorch's pinned allocator would round a 335 MiB block up to 512.
        if int(torch.cuda.cudart().cudaHostRegister(buffer.data_ptr(), size, 0)) != 0:
            _clear_pending_error(device)
            self.learned_limit = int(self.bytes * KEPT_AFTER_REFUSAL)
            raise PinningRefused(f"The driver would pin no more than {self.bytes:,} bytes.")
        self._sizes[buffer.data_ptr()] = size
        self.peak_bytes = max(self.peak_bytes, self.bytes)
        weakref.finalize(buffer, self._unpin, buffer.data_ptr(), memory).atexit = False
        return buffer

    def _unpin(self, address: int, memory: np.ndarray) -> None:
        """Unpins a buffer that was dropped. `memory` is an argument only so that it stays allocated until now."""
        torch.cuda.cudart().cudaHostUnregister(address)
        del self._sizes[address]


def _clear_pending_error(device: torch.device) -> None:
    """Launches a kernel to clear CUDA's last error, which would otherwise be raised again at the next launch."""
    with suppress(RuntimeError):
        torch.ones(1, device=device).add_(1)


pinned_memory = PinnedMemory()  # one for all models, as the system's limit is on the process
