"""All that a model needs to know of ranks."""

from typing import TypeVar

from torch import Tensor

from shared.attention.router import Attention

T = TypeVar("T")


class Portion:
    """This process's part of a prediction. By itself it is the whole.

    Every rank must call these, and its attention, in the same order.
    """

    tokens = slice(None)

    def attention(self, alone: Attention) -> Attention:
        """One that also reaches the keys of the other ranks' tokens."""
        return alone

    def chunk(self, wanted: int) -> int:
        """How many queries to give that at a time."""
        return wanted

    def samples(self, count: int) -> range:
        return range(count)

    def join_tokens(self, rows: Tensor) -> Tensor:
        """From a row for each of `tokens` to one for every token."""
        return rows

    def join_samples(self, results: Tensor, count: int) -> Tensor:
        """From a result for each of `samples(count)` to one for every sample."""
        return results

    def agreed(self, decision: T) -> T:
        """The first rank's, for whatever rounding might decide differently on another card."""
        return decision
