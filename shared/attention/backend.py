"""The interface of an attention backend. Tensors are [batch, tokens, heads, width].

Attention runs in two stages: `Backend.prepare` takes K and V once, and the function that it returns takes the queries
chunk by chunk.
"""

from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor

from shared.kernels.plain import Rows

Output = TypeVar("Output")

HALVES = (torch.float16, torch.bfloat16)

# What a backend can declare. "gqa" is grouped-query attention; the others are fields of `Options`.
Feature = Literal["mask", "bias", "causal", "window", "dropout", "lse", "gradients", "gqa", "k_lens", "seen"]


class Options(NamedTuple):
    """The options of one call, as a backend receives them.

    A backend gets only the features that it declared, at least one query and one key, and a positive scale. `causal`
    and `window` are never combined with each other, a mask or a bias, and come with as many queries as keys. The
    caller zeroes the rows that see no key.
    """

    scale: float
    mask: Tensor | None = None  # boolean [batch or 1, heads or 1, queries or 1, keys]
    bias: Tensor | None = None  # shaped likewise
    causal: bool = False
    window: tuple[int, int] | None = None
    dropout: float = 0.0
    lse: bool = False  # also return the log-sum-exp of each query's logits
    gradients: bool = False  # autograd is recording the call
    k_lens: Tensor | None = None  # int32 [batch], on the device
    seen: Tensor | None = None  # boolean [batch or 1, key heads or 1, keys]: the keys that some query attends to
    # Keys outside `seen` may hold anything, even NaN.


Attended = tuple[Tensor, Tensor | None]  # the output and, if asked for, the LSE as [batch, heads, queries]
Attend = Callable[[Tensor, int], Attended]  # takes a chunk of queries and the index of its first query


@dataclass(frozen=True)
class Fusing(Generic[Output]):
    """An attention function with a second form, `raw`, that fuses in Q's RMS norm, RoPE and the output's cast.

    `raw` takes the queries before their RMS norm, that norm's weight, the rotary table, and the input dtype of the
    next linear. It returns FP8 if that dtype is FP8, and otherwise the queries' dtype.
    """

    attend: Callable[[Tensor, int], Output]
    raw: Callable[[Tensor, Tensor, Tensor, torch.dtype], Rows]

    def __call__(self, q: Tensor, offset: int) -> Output:
        return self.attend(q, offset)


@dataclass(frozen=True)
class Backend:
    """An attention implementation, with the calls that it supports. Any other call falls back to `sdpa`."""

    name: str
    prepare: Callable[[Tensor, Tensor, Options], Attend]  # the work on K and V that all chunks of queries share
    features: Container[Feature] = ()
    dtypes: Container[torch.dtype] = HALVES
    widths: Container[int] = range(1, 2**31)  # the supported head dimensions
    bits: int = 16  # of its least precise operand; 16 counts as exact
    graph_safe: bool = True  # whether a CUDA graph can capture it
    objection: Callable[[Tensor], str | None] | None = None  # a further check on K: says what is unsupported, or None

    def cannot_take(self, k: Tensor, options: Options) -> str | None:
        """The first unsupported thing in this call, worded to follow "cannot take". None if all is supported."""
        if k.dtype not in self.dtypes:
            return f"{k.dtype} tensors"
        if k.shape[3] not in self.widths:
            return f"heads of width {k.shape[3]}"
        features = self.features
        if options.gradients and "gradients" not in features:
            return "a call that needs gradients"
        if options.bias is not None and "bias" not in features:
            return "a bias"
        if options.mask is not None and "mask" not in features:
            return "a mask, or a window that needs one"
        if options.causal and "causal" not in features:
            return "a causal call"
        if options.window and "window" not in features:
            return "a window"
        if options.dropout and "dropout" not in features:
            return "dropout"
        if options.lse and "lse" not in features:
            return "return_lse"
        if not self.graph_safe and k.is_cuda and torch.cuda.is_current_stream_capturing():
            return "part in a CUDA graph"
        return self.objection(k) if self.objection else None
