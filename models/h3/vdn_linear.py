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
from shared.kernels.plain import Kernels
from shared.weights.linear import Weights

TEXT_SHARE = 0.5  # both scans start from the text's state, and their results add up


class Features(NamedTuple):
    """What every row gives to the scans."""

    k: Tensor  # [rows, heads, width], before the norm and RoPE
    v: Tensor
    beta: Tensor  # [rows, heads]


class _Update(NamedTuple):
    """Steps of a scan, S <- S @ transition + injection. Each is fp32 [frames, heads, width, width]."""

    transition: Tensor
    injection: Tensor


def inner_rows(layout: Layout) -> slice:
    """The rows of the video without its first and last frame."""
    return slice(layout.video_rows.start + layout.frame_rows, layout.video_rows.stop - layout.frame_rows)


def frame_states(
    features: Features,
    log_decay: Tensor,
    weights: Weights,
    layout: Layout,
    segments: Sequence[Segment],
    kernels: Kernels,
) -> Tensor:
    """The state that each inner frame reads, [frames, heads, value width, key width], in the type of the keys.

    `log_decay` is the logarithm of alpha, [frames, heads, width].
    """
    k, v, beta = (x[None, : layout.text] for x in features)
    gains = beta.sqrt()
    of_the_text = _solve(kernels.silu_heads(k, True, gains=gains), kernels.silu_heads(v, False, gains=gains))
    start = TEXT_SHARE * of_the_text.injection[0]
    del of_the_text
    updates = _frame_updates(features, weights, layout, kernels)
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


def read_out(q: Tensor, states: Tensor, first: int, frame_rows: int, kernels: Kernels) -> Tensor:
    """The answers to raw queries [rows, heads, width], which start at row `first` of the inner frames."""
    queries = kernels.silu_heads(q[None], unit=True)[0]
    answers = torch.empty_like(q)
    for frame in range(first // frame_rows, (first + len(q) - 1) // frame_rows + 1):
        rows = slice(max(frame * frame_rows - first, 0), (frame + 1) * frame_rows - first)
        torch.bmm(queries[:, rows], states[frame].mT, out=answers[rows].transpose(0, 1))
    return answers


def _frame_updates(features: Features, weights: Weights, layout: Layout, kernels: Kernels) -> _Update:
    """Each inner frame's step, without its decay."""
    frames, rows, columns = layout.grid
    count = frames - 2
    k, v, beta = (x[inner_rows(layout)].unflatten(0, (count, -1)) for x in features)
    heads, width = k.shape[2:]
    updates = _Update(*k.new_empty(2, count, heads, width, width, dtype=torch.float32))

    def convolved(name: str, x: Tensor, group: slice) -> Tensor:
        """Some heads after their convolutions within and across frames, as `_solve` takes them."""
        in_space, in_time = (
            weights[f"{name}_in_{axes}"].unflatten(0, (heads, width))[group] for axes in ("space", "time")
        )
        volume = x[:, :, group].contiguous().view(count, rows, columns, -1).permute(0, 3, 1, 2)  # channels last
        volume = F.conv2d(volume, in_space.flatten(0, 1).to(x.dtype), padding=TAPS // 2, groups=volume.shape[1])
        mixed = volume.permute(0, 2, 3, 1).contiguous().view(count, rows * columns, -1, width)
        taps = in_time[:, :, 0].movedim(2, 0).contiguous()
        return kernels.silu_heads(mixed, name == "k", taps, beta[:, :, group].sqrt().contiguous())

    for first in range(0, heads, HEADS_AT_ONCE):
        group = slice(first, first + HEADS_AT_ONCE)
        update = _solve(convolved("k", k, group), convolved("v", v, group))
        updates.transition[:, group], updates.injection[:, group] = update
    return updates


def _solve(k: Tensor, v: Tensor) -> _Update:
    """(I + A)^-1, and B times that, from K and V [frames, heads, rows, width] that are scaled by the root of beta.

    Real keys are much alike, so an A in 16 bits can have eigenvalues below -1. In fp32, I + A is always positive
    definite, and nothing has to wait for the device to confirm that.
    """
    b = (v.mT @ k).float()
    k = k.float()
    a = k.mT @ k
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
