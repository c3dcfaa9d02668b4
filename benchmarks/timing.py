"""Measuring and reporting."""

import json
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


def seconds(work: Callable[[], object], repeats: int) -> float:
    return timed(work, repeats)[0]


def timed(work: Callable[[], T], repeats: int) -> tuple[float, T]:
    """Returns the median wall time of `work`, and its last result. It warms up once, and synchronises each run."""
    times = []
    for _ in range(repeats + 1):
        _synchronise()
        start = time.perf_counter()
        result = work()
        _synchronise()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:]), result


def _synchronise() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


def report(what: str, **figures: object) -> None:
    rounded = {name: float(f"{value:.4g}") if isinstance(value, float) else value for name, value in figures.items()}
    print(json.dumps({"what": what, **rounded}), flush=True)


def anonymous_ram() -> int:
    """The bytes of RAM that this process holds, pinned included. Mapped files do not count. Linux only."""
    sizes = re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * sum(map(int, sizes))
