"""The process that times and checks. Arguments: a folder for the answers, a device, and each `Request` as JSON."""

import os
import sys
from collections.abc import Callable
from functools import cache
from math import inf, prod
from statistics import median
from time import perf_counter

import torch
from pydantic import TypeAdapter
from torch import Tensor

from models.wan.config import TransformerConfig
from reelwright.bench.execution import REFERENCE, execution_of
from reelwright.bench.random_block import random_block, random_input
from reelwright.bench.workload import Measurement, Request
from shared.errors import UserError
from shared.memory.device import capped, release
from shared.trial.attention import LIMITS, reference
from shared.trial.child import serve
from shared.weights.precision import DTYPES

BLOCK_LIMITS = {16: 0.03, 8: 0.15}  # by bits. bf16 costs this block 0.006, fp8 0.07, and useless attention 0.3
TIMED_SECONDS = 2.0  # a slow card fills them with one run
MOST_RUNS = 15
CHECKED_ROWS = slice(None, None, 13)  # of a block's output: every tile of every kernel has some
CHECKED_QUERIES = 64


def measure(subject: str, device: torch.device, half: torch.dtype) -> Measurement:
    request = TypeAdapter(Request).validate_json(subject)
    release(device)
    with capped(device, request.memory):
        return _block(request, device) if request.whole_block else _attention(request, device, half)


def _block(request: Request, device: torch.device) -> Measurement:
    config, backends = request.config, request.backends
    linears, compute = DTYPES[backends.precision], DTYPES[backends.compute]
    expected = _expected_update(config, request.grid, compute, device)
    run = execution_of(backends, request.chunk, _refuse)
    block = random_block(config, linears, compute, device)
    state = random_input(config, request.grid, compute, device)

    def one_block() -> Tensor:
        block(state, run)
        return state.x

    before = state.x[CHECKED_ROWS].clone()
    update = one_block()[CHECKED_ROWS] - before  # this first run also compiles the kernels
    error = _relative_error(update.cpu(), expected) if state.x.sum().isfinite() else inf
    del before, update
    backend = run.attention.chosen(device)
    is_exact = backend.bits == 16 and linears.itemsize > 1
    return Measurement(*_timed(one_block), error, BLOCK_LIMITS[16 if is_exact else 8], backend.name)


@cache
def _expected_update(
    config: TransformerConfig, grid: tuple[int, int, int], compute: torch.dtype, device: torch.device
) -> Tensor:
    """What the block adds to its input. The input itself would hide the errors."""
    block = random_block(config, compute, compute, device)
    state = random_input(config, grid, compute, device)
    before = state.x[CHECKED_ROWS].clone()
    block(state, REFERENCE)
    return (state.x[CHECKED_ROWS] - before).cpu()


def _attention(request: Request, device: torch.device, half: torch.dtype) -> Measurement:
    """One call on all queries, with whatever quantisation the mode needs."""
    heads = request.config.heads
    attention = execution_of(request.backends, request.chunk, _refuse).attention
    torch.manual_seed(0)
    shape = 1, prod(request.grid), heads, request.config.dim // heads
    q, k, v = (torch.randn(shape, device=device, dtype=half) for _ in "qkv")

    rows = torch.linspace(0, shape[1] - 1, CHECKED_QUERIES, device=device).long()
    each_head = zip(q[:, rows].split(1, 2), k.split(1, 2), v.split(1, 2), strict=True)  # all at once need gigabytes
    expected = torch.cat([reference(*head) for head in each_head], 2)

    def one_call() -> Tensor:
        return attention.prepare(k, v)(q, 0)

    error = _relative_error(one_call()[:, rows], expected)
    backend = attention.chosen(device)
    return Measurement(*_timed(one_call), error, LIMITS[backend.bits], backend.name)


def _timed(work: Callable[[], Tensor]) -> tuple[float, int]:
    """The median milliseconds, and the number of runs. The device must be idle and the kernels compiled."""
    times: list[float] = []
    while sum(times) < TIMED_SECONDS and len(times) < MOST_RUNS:
        start = perf_counter()
        result = work()
        result[(0,) * result.ndim].item()  # waits for the device
        times.append(perf_counter() - start)
        del result
    return 1000 * median(times), len(times)


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    return float(torch.dist(actual.float(), expected) / expected.norm())


def _refuse(fallback: str) -> None:
    """Or SDPA's time would be reported under another mode's name."""
    raise UserError(fallback)


if __name__ == "__main__":
    serve(measure, *sys.argv[1:])
    os._exit(0)  # some packages hang or crash while torch unloads
