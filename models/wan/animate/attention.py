"""The self-attention of Animate 2's generated stream.

A query of frame j takes one softmax over all generated tokens and, from frame 1 on, the tokens of driving frame j - 1.
That needs no mask. Each set of keys gets a plain call, and the results are merged by their log-sum-exp (LSE).
Adding to the LSE of a set adds to all its logits.
"""

from collections.abc import Callable
from math import exp
from typing import NamedTuple

import torch
from torch import Tensor

from shared.attention.backend import Attended, Options
from shared.attention.router import Attention
from shared.attention.sparse.sparsity import Grid
from shared.kernels.plain import Rows

Project = Callable[[Rows, Tensor], tuple[Tensor, Tensor]]  # from a layer's input and RoPE to K and V, [tokens, dim]


class Pattern(NamedTuple):
    """What the generated stream's attention is like in every block of one window."""

    frame_tokens: int  # in a generated frame
    driving_frame_tokens: int
    driving_rope: Tensor
    bias: float  # added to the logits of generated frame 1's keys
    log_zero_keys: Tensor | None  # [tokens]: see `log_zero_keys`


class DrivingKeys(NamedTuple):
    """What one block's generated stream sees of the driving stream."""

    normed: Rows  # the input of the block's self-attention, from which K and V follow
    pattern: Pattern


def log_zero_keys(generated: Grid, driving: Grid, slots: tuple[int, int], bias: float) -> Tensor | None:
    """For each generated token, the logarithm of the summed exponentials of its zero keys. None if there are none.

    The official code packs both streams into buffers of `slots`: a full window's latent frames, and the tokens of the
    requested area. The slots that stay empty remain in the softmax, with a logit of 0 and a value of 0.
    """
    frames, rows, columns = generated
    frame_tokens = rows * columns
    driving_frame_tokens = driving[1] * driving[2]
    slot_frames = max(slots[0] + 1, frames)
    frame_slots = max(slots[1], frame_tokens, driving_frame_tokens)

    in_missing_frames = (slot_frames - frames) * frame_slots
    in_own_frames = (frame_slots - frame_tokens) * (frames - 1 + exp(bias))
    counts = torch.full((frames,), in_missing_frames + in_own_frames)
    counts[1:] += frame_slots - driving_frame_tokens
    return counts.log().repeat_interleave(frame_tokens) if counts.any() else None


def prepare_driven(
    k: Tensor, v: Tensor, driving: DrivingKeys, project: Project, attention: Attention
) -> Callable[[Tensor, int], Tensor]:
    """Like `Attention.prepare`, for the generated stream's K and V, which it may reorder.

    Each chunk of queries must be whole frames.
    """
    pattern = driving.pattern
    size = pattern.frame_tokens
    options = Options(k.shape[3] ** -0.5, lse=True)
    attend_biased = None
    if pattern.bias:
        # The order of keys does not matter. With frame 1 in front, the others lie in one piece.
        for x in (k, v):
            x[:, : 2 * size] = x[:, : 2 * size].roll(size, 1)
        attend_biased = attention.route(k[:, :size], v[:, :size], options)
        k, v = k[:, size:], v[:, size:]
    attend_generated = attention.route(k, v, options)

    def attend_driving(q: Tensor, first_frame: int) -> Attended:
        """Each frame of queries [frames, tokens, heads, width] attends to its own driving frame, as one batch."""
        frames, _, heads, width = q.shape
        start = first_frame * pattern.driving_frame_tokens
        rows = slice(start, start + frames * pattern.driving_frame_tokens)
        k, v = project(_sliced(driving.normed, rows), pattern.driving_rope[rows])
        attend = attention.route(k.view(frames, -1, heads, width), v.view(frames, -1, heads, width), options)
        del k, v  # an 8-bit backend has made its own
        return attend(q, 0)

    def attend(q: Tensor, offset: int) -> Tensor:
        out, lse = _by_token(attend_generated(q, 0))
        if attend_biased:
            _merge(out, lse, attend_biased(q, 0), pattern.bias)

        undriven = size if offset == 0 else 0  # frame 0 is the image's, and has no driving frame
        if q.shape[1] > undriven:
            frames_q, frames_out, frames_lse = (x[0, undriven:].unflatten(0, (-1, size)) for x in (q, out, lse))
            _merge(frames_out, frames_lse, attend_driving(frames_q, (offset + undriven) // size - 1))

        if pattern.log_zero_keys is not None:
            zero_keys_lse = pattern.log_zero_keys[offset : offset + q.shape[1], None, None]
            out.mul_(torch.sigmoid(lse - zero_keys_lse).to(out.dtype))
        return out

    return attend


def _by_token(attended: Attended) -> tuple[Tensor, Tensor]:
    """The output, and the LSE as [batch, tokens, heads, 1], so that it broadcasts against the output."""
    out, lse = attended
    assert lse is not None
    return out, lse.transpose(1, 2).float().contiguous()[..., None]


def _merge(out: Tensor, lse: Tensor, other: Attended, bias: float = 0.0) -> None:
    """Updates `out` and `lse` in place, to be those of attention over the keys of `other` too."""
    other_out, other_lse = _by_token(other)
    other_lse = other_lse + bias
    out.lerp_(other_out, torch.sigmoid(other_lse - lse).to(out.dtype))
    lse.copy_(torch.logaddexp(lse, other_lse))


def _sliced(matrix: Rows, rows: slice) -> Rows:
    """Some rows of a matrix. Their scales are copied, since a matmul may need them at an aligned address."""
    scale = None if matrix.scale is None else matrix.scale[rows].clone()
    return Rows(matrix.data[rows], scale, matrix.rotation)
