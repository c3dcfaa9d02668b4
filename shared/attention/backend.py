"""What an attention mode provides and declares. Tensors are [batch, tokens, heads, width]."""

from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor

from shared.kernels.plain import Rows

Output = TypeVar("Output")

HALVES = (torch.float16, torch.bfloat16)

Feature = Literal["mask", "bias", "causal", "window", "dropout", "lse", "gradients", "gqa", "k_lens", "seen"]


class Options(NamedTuple):
    """A backend receives only what it declared, at least one query and one key, and a positive scale.

    `causal` and `window` come alone, with as many queries as keys. The router clears rows that see no key.
    """

    scale: float
    mask: Tensor | None = None  # boolean [batch or 1, heads or 1, queries or 1, keys]
    bias: Tensor | None = None  # shaped likewise
    causal: bool = False
    window: tuple[int, int] | None = None
    dropout: float = 0.0
    lse: bool = False
    gradients: bool = False
    k_lens: Tensor | None = None  # int32 [batch], on the device
    seen: Tensor | None = None  # boolean [batch or 1, key heads or 1, keys]; the other keys may hold anything


Attended = tuple[Tensor, Tensor | None]  # the output and, if asked for, the LSE as [batch, heads, queries]
Attend = Callable[[Tensor, int], Attended]  # takes a chunk of queries and the position of its first


@dataclass(frozen=True)
class Fusing(Generic[Output]):
    """Attends like any other, and offers a model `raw`, which takes on the work just before and after attention.

    That takes queries before their RMS norm, its weight, the rotary table and the type that the next linear takes. It
    returns FP8 if so asked, and otherwise the queries' type.
    """

    attend: Callable[[Tensor, int], Output]
    raw: Callable[[Tensor, Tensor, Tensor, torch.dtype], Rows]

    def __call__(self, q: Tensor, offset: int) -> Output:
        return self.attend(q, offset)


@dataclass(frozen=True)
class Backend:
    name: str
    prepare: Callable[[Tensor, Tensor, Options], Attend]  # the work on K and V that all chunks of queries share
    features: Container[Feature] = ()
    dtypes: Container[torch.dtype] = HALVES
    widths: Container[int] = range(1, 2**31)
    bits: int = 16  # of its coarsest operand; 16 counts as exact
    graph_safe: bool = True
    objection: Callable[[Tensor], str | None] | None = None  # names anything else about K that it cannot take

    def cannot_take(self, k: Tensor, options: Options) -> str | None:
        """What in this call it could not honour."""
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
