"""The trial of an attention mode: right on hard inputs, and how fast at the size of a video."""

from collections.abc import Callable, Iterator
from statistics import median
from time import perf_counter

import torch
from torch import Tensor

from shared.attention.backend import Attend, Fusing, Options
from shared.attention.registry import import_backend
from shared.errors import UserError
from shared.kernels.int8_attention.scheme import variant_for
from shared.kernels.plain import FP8, Kernels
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
    _try_raw(backend.prepare(k, v, options), q[:, -CHECKED_ROWS:], k, v, limit)
    milliseconds = median_milliseconds(lambda: attend(q, k, v))
    masked = backend.name if "mask" in backend.features else "sdpa"
    return Verdict(None, max(errors), milliseconds, backend.name, masked, backend.bits)


def _try_raw(attend: Attend, q: Tensor, k: Tensor, v: Tensor, limit: float) -> None:
    if not isinstance(attend, Fusing):
        return
    gain = torch.rand(q.shape[2] * WIDTH, device=q.device) + 0.5
    angles = torch.randn(q.shape[1], WIDTH // 2, device=q.device)
    rope = torch.stack((angles.cos(), angles.sin()), 2)
    expected = reference(Kernels().rms_rope(q.flatten(2)[0].clone(), gain, rope).view(q.shape), k, v)
    has_fp8 = not q.is_cuda or variant_for(torch.cuda.get_device_capability(q.device)).fp8
    rows = attend.raw(3 * q, gain, rope, FP8 if has_fp8 else q.dtype)
    checked_error(rows.float().view(q.shape), expected, limit, "queries before their norm")


def _hard_inputs(q: Tensor, k: Tensor, v: Tensor) -> Iterator[tuple[str, Tensor, Tensor, Tensor]]:
    uneven = k + 10 * k[:, :1]
    uneven[..., 0] *= 3
    yield "keys with an offset and an outlier", q, uneven, v
    yield "large values", q * 0, k, 3e4 + 1e3 * v
    yield "zeros", q, k * 0, v * 0
    yield "a short sequence", q, k[:, :384], v[:, :384]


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
