"""The interface through which a model runs on several ranks without knowing how."""

from typing import TypeVar

from torch import Tensor

from shared.attention.router import Attention

T = TypeVar("T")


class Portion:
    """The tokens and samples that this process computes: all of them here, and one rank's share in `Split`.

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
        """All-gathers the rows of this process's `tokens` into a row for every token."""
        return rows

    def join_samples(self, results: Tensor, count: int) -> Tensor:
        """All-gathers the results of this process's `samples(count)` into a result for every sample."""
        return results

    def agreed(self, decision: T) -> T:
        """Rank 0's `decision`. It is for choices that rounding could make differ between GPUs."""
        return decision
