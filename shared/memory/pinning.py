"""Pinned (page-locked) RAM, which a card can read while it computes. The system limits how much a process gets."""

import weakref
from contextlib import suppress
from math import inf

import numpy as np
import torch
from torch import Tensor

from shared.errors import UserError

PAGE = 4096
KEPT_AFTER_REFUSAL = 0.75  # the driver pins memory of its own, so it needs some back


class PinningRefused(torch.OutOfMemoryError):
    """The driver would pin no more. Its error has been cleared, so the card can be used again."""


def ordinary_buffer(size: int) -> Tensor:
    """Unpinned RAM. Windows refuses it once RAM and the page file together are promised to programs."""
    try:
        return torch.empty(size, dtype=torch.uint8, device="cpu")
    except RuntimeError as error:  # the allocator raises no narrower kind
        raise UserError(
            "The system has no more RAM for the model's weights. Close other programs, plan for less with --ram, or "
            "enlarge the page file."
        ) from error


class PinnedMemory:
    """Hands out pinned buffers, and counts the bytes that are pinned."""

    def __init__(self) -> None:
        self.planned_limit: int | None = None  # that of the running job's budget
        self.learned_limit: int | None = None  # what is safe to ask for, once the driver has refused
        self.peak_bytes = 0
        self._sizes: dict[int, int] = {}  # by address

    @property
    def bytes(self) -> int:
        return sum(self._sizes.values())

    def buffer(self, size: int, device: torch.device) -> Tensor:
        """Pinned until it is dropped. Past either limit it is ordinary RAM, which a card reads more slowly."""
        memory = ordinary_buffer(size + 2 * PAGE).numpy()
        start = -memory.ctypes.data % PAGE
        buffer = torch.from_numpy(memory[start : start + size]).zero_()  # faults its pages in parallel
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
        """Takes `memory` only to keep it allocated until now."""
        torch.cuda.cudart().cudaHostUnregister(address)
        del self._sizes[address]


def _clear_pending_error(device: torch.device) -> None:
    """CUDA reports a failed call again at the next launch, and only then forgets it."""
    with suppress(RuntimeError):
        torch.ones(1, device=device).add_(1)


pinned_memory = PinnedMemory()  # one for all models, as the system's limit is on the process
