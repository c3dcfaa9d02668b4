"""The child process that times a block or an attention call, and measures its error.

Its arguments are a folder for the results, a device, and each `Request` as JSON.
"""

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

from models.bench import Bench
from reelwright.bench.execution import REFERENCE, execution_of
from reelwright.bench.workload import Measurement, Request
from shared.attention.sparse.sparsity import Grid
from shared.errors import UserError
from shared.memory.device import capped, release
from shared.trial.attention import LIMITS, reference
from shared.trial.child import serve
from shared.weights.precision import DTYPES, Precision

# The largest relative error of a block that passes, for 16-bit and for 8-bit paths.
# For scale: bf16 gives 0.006, fp8 0.07, and broken attention that only averages V gives 0.3.
BLOCK_LIMITS = {16: 0.03, 8: 0.15}
TIMED_SECONDS = 2.0  # runs repeat for this long; on a slow GPU that may be a single run
MOST_RUNS = 15
CHECKED_ROWS = slice(None, None, 13)  # the output rows to compare; this stride hits every tile of every kernel
CHECKED_QUERIES = 64


def measure(subject: str, device: torch.device, half: torch.dtype) -> Measurement:
    """Answers one request. `half` is the 16-bit dtype of this device."""
    request = TypeAdapter(Request).validate_json(subject)
    release(device)
    with capped(device, request.memory):
        return _measure_block(request, device) if request.whole_block else _measure_attention(request, device, half)


def _measure_block(request: Request, device: torch.device) -> Measurement:
    """Checks one random block against the reference, and times it."""
    bench = request.spec().bench()
    backends = request.backends
    precision = Precision(DTYPES[backends.precision], DTYPES[backends.compute])
    expected = _expected_update(bench, request.grid, precision.compute, device)
    execution = execution_of(backends, request.chunk, _refuse_fallback)
    block = bench.random_block(precision, device)
    state = bench.random_state(request.grid, precision.compute, device)
    stream = bench.streams(state)[0]

    def one_block() -> Tensor:
        block(state, execution)
        return stream

    before = stream[CHECKED_ROWS].clone()
    update = one_block()[CHECKED_ROWS] - before  # this first run also compiles the kernels
    error = _relative_error(update.cpu(), expected) if stream.sum().isfinite() else inf
    del before, update
    backend = execution.attention.chosen(device)
    is_exact = backend.bits == 16 and not precision.quantised
    return Measurement(*_timed(one_block), error, BLOCK_LIMITS[16 if is_exact else 8], backend.name)


@cache
def _expected_update(bench: Bench, grid: Grid, compute: torch.dtype, device: torch.device) -> Tensor:
    """What the reference block adds to its input. In the whole output, the input would hide the errors."""
    block = bench.random_block(Precision(compute, compute), device)
    state = bench.random_state(grid, compute, device)
    stream = bench.streams(state)[0]
    before = stream[CHECKED_ROWS].clone()
    block(state, REFERENCE)
    return (stream[CHECKED_ROWS] - before).cpu()


def _measure_attention(request: Request, device: torch.device, half: torch.dtype) -> Measurement:
    """Checks and times one attention call on all queries, including any quantisation that the mode needs."""
    traits = request.spec().traits
    attention = execution_of(request.backends, request.chunk, _refuse_fallback).attention
    torch.manual_seed(0)
    shape = 1, prod(request.grid), traits.heads, traits.head_width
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


def _refuse_fallback(fallback: str) -> None:
    """Makes a fallback an error. Otherwise SDPA's time would be reported under another mode's name."""
    raise UserError(fallback)


if __name__ == "__main__":
    serve(measure, *sys.argv[1:])
    os._exit(0)  # some packages hang or crash while torch unloads
