"""What an attention mode provides. Tensors are [batch, tokens, heads, width]."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


class Options(NamedTuple):
    scale: float
    mask: Tensor | None = None  # boolean, 4-D, broadcasts to [batch, heads, queries, keys]
    k_lens: Tensor | None = None  # int32 [batch], on the device
    return_lse: bool = False


# Takes a chunk of queries and the position of its first; gives the output and, if asked for, the LSE.
Attend = Callable[[Tensor, int], tuple[Tensor, Tensor | None]]


@dataclass(frozen=True)
class Backend:
    name: str
    prepare: Callable[[Tensor, Tensor, Options], Attend]  # the work on K and V that all chunks of queries share
    max_width: int | None = None
    graph_safe: bool = True
