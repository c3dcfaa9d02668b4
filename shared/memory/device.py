"""Keeping PyTorch's allocator to a budget, and the host in step with the card."""

import gc
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from shared.memory.link import Link, Mark

# How the driver, Triton, cuBLAS, cuDNN and Metal say it. Only PyTorch's own allocator raises OutOfMemoryError.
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
    """One stage of a job. Past the limit it fails at once, where Windows would spill into RAM and crawl."""
    if device.type != "cuda":
        with recognising_oom():
            yield
        return
    with recognising_oom(), torch.cuda.device(device):
        before = torch.cuda.get_per_process_memory_fraction()
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(min(limit / torch.cuda.mem_get_info()[1], before))
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(before)


def release(device: torch.device) -> None:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()


def paced(link: Link, check: Callable[[], None]) -> Callable[[], None]:
    """For use between blocks: keeps the host at most a block ahead, so that `check` can stop the work promptly."""
    previous: Mark = None

    def wait_and_check() -> None:
        nonlocal previous
        link.host_waits(previous)
        previous = link.compute_mark()
        check()

    return wait_and_check
