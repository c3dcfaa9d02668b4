"""VDN's linear branch: a summary of the frames outside each window, as one matrix for each frame and head.

Each frame updates a state S by the delta rule, S <- (S diag(alpha) + B)(I + A)^-1, where A = K^T beta K and
B = V^T beta K. One scan runs forwards and one backwards. A frame reads both at its window's ends, decayed to itself.
The first and the last frame take no part, since softmax attention covers them.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from models.h3.sequence import Layout
from models.h3.vdn_files import HEADS_AT_ONCE, TAPS
from shared.attention.sparse.vdn_windows import Segment
from shared.weights.linear import Weights

EPSILON = 1e-6
TEXT_SHARE = 0.5  # both scans start from the text's state, and their results add up


class _Update(NamedTuple):
    """Steps of a scan, S <- S @ transition + injection. Each is fp32 [frames, heads, width, width]."""

    transition: Tensor
    injection: Tensor


def inner_rows(layout: Layout) -> slice:
    """The rows of the video without its first and last frame."""
    return slice(layout.video_rows.start + layout.frame_rows, layout.video_rows.stop - layout.frame_rows)


def frame_states(
    k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor, weights: Weights, layout: Layout, segments: Sequence[Segment]
) -> Tensor:
    """The state that each inner frame reads, [frames, heads, value width, key width], in the type of `k`.

    `k` and `v` are [rows, heads, width], before the norm and RoPE. `beta` is [rows, heads], and `log_decay` is the
    logarithm of alpha, [frames, heads, width].
    """
    text = slice(layout.text)
    start = (
        TEXT_SHARE * _solve(*_statistics(_unit(k[None, text]), F.silu(v[None, text]), beta[None, text])).injection[0]
    )
    updates = _frame_updates(k, v, beta, weights, layout)
    updates.transition.mul_(log_decay.exp()[..., None])

    count = len(log_decay)
    # From here on, frames are numbered among the inner ones.
    spans = [
        (segment.frames.start - 1, segment.frames.stop - 1, segment.window.start - 1, segment.window.stop - 1)
        for segment in segments
        if segment.window
    ]
    forward = _scan(start, updates, range(count), keep={low for _, _, low, _ in spans})
    backward = _scan(start, updates, reversed(range(count)), keep={count - high for _, _, _, high in spans})
    del updates

    states = k.new_empty(count, *start.shape)
    for first, stop, low, high in spans:
        since_before = log_decay[low:stop].cumsum(0)[first - low :].exp()
        since_after = log_decay[first:high].flip(0).cumsum(0).flip(0)[: stop - first].exp()
        before = forward[low] * since_before[:, :, None]
        states[first:stop] = before.addcmul_(backward[count - high], since_after[:, :, None])
    return states


def read_out(q: Tensor, states: Tensor, first: int, frame_rows: int, norm: Tensor) -> Tensor:
    """The normed answers to raw queries [rows, heads, width], which start at row `first` of the inner frames."""
    q = F.normalize(F.silu(q), dim=-1, eps=EPSILON)
    for frame in range(first // frame_rows, (first + len(q) - 1) // frame_rows + 1):
        own = q[max(frame * frame_rows - first, 0) : (frame + 1) * frame_rows - first].transpose(0, 1)
        own.copy_(own @ states[frame].mT)
    return F.rms_norm(q, norm.shape, norm.to(q.dtype), EPSILON)


def _frame_updates(k: Tensor, v: Tensor, beta: Tensor, weights: Weights, layout: Layout) -> _Update:
    """Each inner frame's step, without its decay."""
    frames, rows, columns = layout.grid
    inner = inner_rows(layout)
    _, heads, width = k.shape
    updates = _Update(*k.new_empty(2, frames - 2, heads, width, width, dtype=torch.float32))

    def convolved(name: str, x: Tensor, group: slice) -> Tensor:
        channels = slice(group.start * width, group.stop * width)
        volume = x[inner, group].reshape(frames - 2, rows, columns, -1)
        in_space, in_time = (weights[f"{name}_in_{axes}"][channels].to(x.dtype) for axes in ("space", "time"))
        return _convolve(volume, in_space, in_time).view(frames - 2, rows * columns, -1, width)

    for first in range(0, heads, HEADS_AT_ONCE):
        group = slice(first, first + HEADS_AT_ONCE)
        keys = _unit(convolved("k", k, group))
        values = F.silu(convolved("v", v, group), inplace=True)
        statistics = _statistics(keys, values, beta[inner, group].unflatten(0, (frames - 2, -1)))
        del keys, values
        updates.transition[:, group], updates.injection[:, group] = _solve(*statistics)
    return updates


def _convolve(volume: Tensor, in_space: Tensor, in_time: Tensor) -> Tensor:
    """Depthwise convolutions of [frames, rows, columns, channels] within each frame, and then across frames."""
    reach = TAPS // 2
    x = F.conv2d(volume.permute(0, 3, 1, 2), in_space, padding=reach, groups=len(in_space)).permute(0, 2, 3, 1)
    taps = in_time[:, 0].T.contiguous()
    out = (x * taps[reach]).contiguous()
    for shift in range(1, reach + 1):
        out[shift:].addcmul_(x[:-shift], taps[reach - shift])
        out[:-shift].addcmul_(x[shift:], taps[reach + shift])
    return out


def _unit(k: Tensor) -> Tensor:
    """SiLU, and then unit length."""
    return F.normalize(F.silu(k), dim=-1, eps=EPSILON)


def _statistics(k: Tensor, v: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    """A and B of each frame, from [frames, rows, heads, width].

    Real keys are much alike, so an A that is rounded to 16 bits can have negative eigenvalues below -1.
    """
    weights = beta.sqrt().mT[..., None]
    k, v = (torch.mul(x.transpose(1, 2), weights, out=x.new_empty(x.transpose(1, 2).shape)) for x in (k, v))
    b = (v.mT @ k).float()
    k = k.float()
    return k.mT @ k, b


def _solve(a: Tensor, b: Tensor) -> _Update:
    """(I + A)^-1, and B times that. I + A is positive definite, so nothing waits for the device to confirm it."""
    identity = torch.eye(a.shape[-1], device=a.device)
    lower = torch.linalg.cholesky_ex(a.add(a.mT).mul_(0.5).add_(identity)).L
    inverse_lower = torch.linalg.solve_triangular(lower, identity.expand_as(lower), upper=False)
    inverse = inverse_lower.mT @ inverse_lower
    return _Update(inverse, b @ inverse)


def _scan(state: Tensor, updates: _Update, frames: Iterable[int], keep: set[int]) -> dict[int, Tensor]:
    """The state after each of those numbers of frames that `keep` names."""
    kept = {0: state}
    for done, frame in zip(range(1, max(keep) + 1), frames, strict=False):
        state = torch.baddbmm(updates.injection[frame], state, updates.transition[frame])
        if done in keep:
            kept[done] = state
    return kept
