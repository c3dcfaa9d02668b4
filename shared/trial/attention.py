"""The trial of an attention mode: right on hard inputs, and how fast at the size of a video."""

from collections.abc import Callable, Iterator
from statistics import median
from time import perf_counter

import torch
from torch import Tensor

from shared.attention.backend import Options
from shared.attention.registry import import_backend
from shared.errors import UserError
from shared.trial.judging import checked_error
from shared.trial.verdicts import Verdict

WIDTH = 128
ON_A_CARD, ELSEWHERE = (32_760, 12), (1020, 2)  # tokens and heads: 100 MB a tensor, and no whole number of tiles
LIMITS = {16: 0.02, 8: 0.1, 4: 0.4}  # by bits: about twice what that rounding costs
TIMED_SECONDS = 0.3
CHECKED_ROWS = 32


def try_attention(mode: str, device: torch.device, dtype: torch.dtype) -> Verdict:
    backend, options = import_backend(mode, device), Options(WIDTH**-0.5)
    tokens, heads = ON_A_CARD if device.type == "cuda" else ELSEWHERE

    def normal(count: int) -> Tensor:
        return torch.randn(1, count, heads, WIDTH, device=device, dtype=dtype)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if obstacle := backend.cannot_take(k, options):
            raise UserError(f"it cannot take {obstacle}")
        return backend.prepare(k, v, options)(q, 0)[0]

    limit, errors = LIMITS[backend.bits], []
    for case, q, k, v in _hard_inputs(normal(201), normal(4090), normal(4090)):
        expected = reference(q, k, v)
        errors.append(checked_error(attend(q, k, v), expected, limit, case))
    q, k, v = normal(tokens), normal(tokens), normal(tokens)
    expected = reference(q[:, -CHECKED_ROWS:], k, v)
    errors.append(checked_error(attend(q, k, v)[:, -CHECKED_ROWS:], expected, limit, "a long sequence"))
    milliseconds = median_milliseconds(lambda: attend(q, k, v))
    masked = backend.name if "mask" in backend.features else "sdpa"
    return Verdict(None, max(errors), milliseconds, backend.name, masked, backend.bits)


def _hard_inputs(q: Tensor, k: Tensor, v: Tensor) -> Iterator[tuple[str, Tensor, Tensor, Tensor]]:
    uneven = k + 10 * k[:, :1]
    uneven[..., 0] *= 3
    yield "keys with an offset and an outlier", q, uneven, v
    yield "large values", q * 0, k, 3e4 + 1e3 * v
    yield "zeros", q, k * 0, v * 0


def reference(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    logits = torch.einsum("bqhd,bkhd->bhqk", q.float() * WIDTH**-0.5, k.float())
    return torch.einsum("bhqk,bkhd->bqhd", logits.softmax(3), v.float())


def median_milliseconds(call: Callable[[], Tensor]) -> float:
    times: list[float] = []
    while sum(times) < TIMED_SECONDS:
        start = perf_counter()
        call()[0, 0, 0, 0].item()  # waits for the device
        times.append(perf_counter() - start)
    return 1000 * median(times)
