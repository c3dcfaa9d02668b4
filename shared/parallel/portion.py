"""The interface through which a model runs on several ranks without knowing how."""

from typing import TypeVar

from torch import Tensor

from shared.attention.router import Attention

T = TypeVar("T")


class Portion:
    """This process's part of a prediction. This base class is the whole of it, and `Split` is one rank's.

    Every rank must call these methods, and its attention, in the same order.
    """

    tokens = slice(None)  # those that this process computes

    def attention(self, alone: Attention) -> Attention:
        """An attention like `alone` that also sees the keys of the other ranks' tokens."""
        return alone

    def chunk(self, wanted: int) -> int:
        """The chunk size to use: `wanted`, or a little more if the ranks need that to stay in step."""
        return wanted

    def samples(self, count: int) -> range:
        """Which of `count` samples this process computes."""
        return range(count)

    def join_tokens(self, rows: Tensor) -> Tensor:
        """From a row for each of `tokens` to one for every token."""
        return rows

    def join_samples(self, results: Tensor, count: int) -> Tensor:
        """From a result for each of `samples(count)` to one for every sample."""
        return results

    def agreed(self, decision: T) -> T:
        """Rank 0's `decision`. It is for choices that rounding could make differ between GPUs."""
        return decision
