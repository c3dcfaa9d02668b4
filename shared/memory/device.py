"""Limits the VRAM that PyTorch may allocate, and how far the host may run ahead of the GPU."""

import gc
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from shared.memory.link import Link, Mark

# The OOM messages of the driver, Triton, cuBLAS, cuDNN and Metal. Only PyTorch's allocator raises OutOfMemoryError.
_OUT_OF_MEMORY = re.compile(r"out of memory|ALLOC(ATION)?_FAILED")


@contextmanager
def recognising_oom() -> Iterator[None]:
    """Raises `torch.OutOfMemoryError` for every way in which a device runs out of memory."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or not _OUT_OF_MEMORY.search(str(error)):
            raise
        raise torch.OutOfMemoryError(str(error)) from error


@contextmanager
def capped(device: torch.device, limit: int) -> Iterator[None]:
    """Limits PyTorch's allocator to `limit` bytes for one stage of a job.

    An allocation past the limit raises an OOM at once. Without it, Windows would spill into RAM and run very slowly.
    """
    if device.type != "cuda":
        with recognising_oom():
            yield
        return
    with recognising_oom(), torch.cuda.device(device):
        before = torch.cuda.get_per_process_memory_fraction()
        torch.cuda.empty_cache()
        total_vram = torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction(min(limit / total_vram, before))
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(before)


def release(device: torch.device) -> None:
    """Collects unreachable tensors, and returns the allocator's unused VRAM to the driver."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()


def paced(link: Link, check: Callable[[], None]) -> Callable[[], None]:
    """A callback for between blocks that waits until the host is at most one block ahead, then calls `check`.

    Otherwise the host would queue a whole pass, and a cancellation would have to wait for it.
    """
    previous: Mark = None

    def wait_and_check() -> None:
        nonlocal previous
        link.host_waits(previous)
        previous = link.compute_mark()
        check()

    return wait_and_check
