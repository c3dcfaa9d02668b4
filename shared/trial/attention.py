"""Trials of a dense attention mode: its accuracy on hard inputs and in a CUDA graph, and its speed at video size."""

from collections.abc import Iterator
from functools import partial
from time import perf_counter

import torch
from torch import Tensor

from shared.attention.backend import Attend, Backend, Fusing, Options
from shared.attention.card import capability_of
from shared.attention.registry import import_backend
from shared.errors import UserError
from shared.kernels.plain import FP8, Kernels
from shared.kernels.target import RTX_40, AttentionShape, attention_shapes
from shared.measurements import Timing, Verdict
from shared.trial.judging import checked_error
from shared.trial.recording import check_recorded
from shared.trial.timing import Wait, Work, compile_each, median_milliseconds, no_wait, race, winner

WIDTH = 128
OPTIONS = Options(WIDTH**-0.5)
# The (tokens, heads) that are timed, on a GPU and elsewhere. Neither token count is a multiple of the tile size.
ON_A_CARD = 32_760, 12  # 100 MB a tensor
ELSEWHERE = 1020, 2
LIMITS = {16: 0.02, 8: 0.1, 4: 0.4}  # the largest error that passes, by bits: about twice what that rounding costs
CHECKED_ROWS = 32
TUNING_SECONDS = 7.0  # the time allowed for compiling other launch shapes

Inputs = tuple[Tensor, Tensor, Tensor]


def try_attention(mode: str, device: torch.device, dtype: torch.dtype, wait: Wait = no_wait) -> Verdict:
    """Checks a dense mode against fp32, and times it."""
    backend = import_backend(mode, device)
    video = _video_inputs(device, dtype)
    error = _check(backend, video)
    wait()
    milliseconds = median_milliseconds(partial(_attend, backend, *video))
    masked = backend.name if "mask" in backend.features else "sdpa"
    return Verdict(error=error, milliseconds=milliseconds, backend=backend.name, masked=masked, bits=backend.bits)


def try_attention_recorded(mode: str, device: torch.device, dtype: torch.dtype) -> Verdict:
    """Checks a dense mode in a CUDA graph."""
    backend = import_backend(mode, device)
    if backend.graph_safe:  # otherwise no job captures it in a graph
        _check_recorded(backend, _video_inputs(device, dtype))
    return Verdict()


def try_attention_shapes(device: torch.device, dtype: torch.dtype, wait: Wait = no_wait) -> Verdict:
    """Times `int8` in each launch shape. A winner must then pass every check that the default has passed."""
    capability = capability_of(device)
    video = _video_inputs(device, dtype)
    assert capability
    default, *others = attention_shapes(capability)

    def build(shape: AttentionShape) -> Work:
        backend = import_backend("int8", device, shape)
        _check_long(backend, *video)
        return partial(_attend, backend, *video)

    def confirm(shape: AttentionShape) -> Work:
        backend = import_backend("int8", device, shape)
        _check(backend, video)
        _check_recorded(backend, video)
        return candidates[shape]

    candidates = {default: build(default)} | compile_each(others, build, perf_counter() + TUNING_SECONDS)
    wait()
    times = race(candidates)
    best = winner(times, default)
    if best != default and not compile_each([best], confirm):
        best = default
    return Verdict(timings={"int8": Timing(times[best], best)})


def _video_inputs(device: torch.device, dtype: torch.dtype) -> Inputs:
    """Random Q, K and V, of a video's size on a card."""
    tokens, heads = ON_A_CARD if device.type == "cuda" else ELSEWHERE
    q, k, v = (torch.randn(1, tokens, heads, WIDTH, device=device, dtype=dtype) for _ in "qkv")
    return q, k, v


def _attend(backend: Backend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    if obstacle := backend.cannot_take(k, OPTIONS):
        raise UserError(f"it cannot take {obstacle}")
    return backend.prepare(k, v, OPTIONS)(q, 0)[0]


def _check(backend: Backend, video: Inputs) -> float:
    """Runs every check outside a graph. Returns the worst error, and raises if one is above the limit."""
    limit = LIMITS[backend.bits]
    errors = []
    for case, q, k, v in _hard_inputs(video[0]):
        errors.append(checked_error(_attend(backend, q, k, v), reference(q, k, v), limit, case))
    errors.append(_check_long(backend, *video))
    _check_raw(backend, video[0][:, -CHECKED_ROWS:], *video[1:])
    return max(errors)


def _check_long(backend: Backend, q: Tensor, k: Tensor, v: Tensor) -> float:
    """Checks a long sequence by its last rows, since the reference for all would not fit in memory."""
    last_rows = _attend(backend, q, k, v)[:, -CHECKED_ROWS:]
    expected = reference(q[:, -CHECKED_ROWS:], k, v)
    return checked_error(last_rows, expected, LIMITS[backend.bits], "a long sequence")


def _check_raw(backend: Backend, q: Tensor, k: Tensor, v: Tensor) -> None:
    """Checks a backend that applies the queries' norm and RoPE itself."""
    gain, rope = _norm_and_rope(q)
    expected = reference(Kernels().rms_rope(q.flatten(2)[0].clone(), gain, rope).view(q.shape), k, v)
    for case, out in _raw_results(backend.prepare(k, v, OPTIONS), 3 * q, gain, rope).items():
        checked_error(out, expected, LIMITS[backend.bits], case)


def _check_recorded(backend: Backend, video: Inputs) -> None:
    """Checks that a CUDA graph gives what direct launches give."""
    q, k, v = video
    few = q[:, -CHECKED_ROWS:]
    gain, rope = _norm_and_rope(few)

    def results() -> dict[str, Tensor]:
        attend = backend.prepare(k, v, OPTIONS)
        last_rows = attend(q, 0)[0][:, -CHECKED_ROWS:].clone()
        return {"a long sequence": last_rows, **_raw_results(attend, few, gain, rope)}

    check_recorded(results)


def _norm_and_rope(q: Tensor) -> tuple[Tensor, Tensor]:
    """A random gain for the queries' norm, and random RoPE angles as cosines and sines."""
    gain = torch.rand(q.shape[2] * WIDTH, device=q.device) + 0.5
    angles = torch.randn(q.shape[1], WIDTH // 2, device=q.device)
    return gain, torch.stack((angles.cos(), angles.sin()), 2)


def _raw_results(attend: Attend, q: Tensor, gain: Tensor, rope: Tensor) -> dict[str, Tensor]:
    """The outputs of `Fusing.raw`, by case: in Q's dtype, and in FP8 if the GPU has FP8 matmuls.

    Empty for a backend that has no fused form.
    """
    if not isinstance(attend, Fusing):
        return {}
    capability = capability_of(q.device)
    types = (q.dtype,) if capability and capability < RTX_40 else (q.dtype, FP8)
    return {
        f"queries before their norm, with {dtype} output": attend.raw(q, gain, rope, dtype).float().view(q.shape)
        for dtype in types
    }


def _hard_inputs(like: Tensor) -> Iterator[tuple[str, Tensor, Tensor, Tensor]]:
    """Named cases on which quantised attention tends to fail."""
    q, k, v = (like.new_empty(1, tokens, *like.shape[2:]).normal_() for tokens in (201, 4090, 4090))
    uneven = k + 10 * k[:, :1]
    uneven[..., 0] *= 3
    yield "keys with an offset and an outlier", q, uneven, v
    yield "large values", q * 0, k, 3e4 + 1e3 * v
    yield "zeros", q, k * 0, v * 0
    yield "a short sequence", q, k[:, :384], v[:, :384]


def reference(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Attention as it is defined, in fp32."""
    logits = torch.einsum("bqhd,bkhd->bhqk", q.float() * WIDTH**-0.5, k.float())
    return torch.einsum("bhqk,bkhd->bqhd", logits.softmax(3), v.float())
