"""A group of ranks that exchange tensors. Every exchange is one all-to-all, so sizes need not be equal."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor
from torch import distributed as dist

from shared.errors import UserError


class RankLost(UserError):
    """The ranks can no longer reach each other."""


@contextmanager
def detecting_lost_ranks() -> Iterator[None]:
    """Wraps a call of torch.distributed, and turns its failure into `RankLost`."""
    try:
        yield
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        raise RankLost(
            f"A rank has died or cannot be reached ({cause}). Start again with the same --seed, and the job "
            "goes on from its saved steps."
        ) from error


@dataclass(frozen=True)
class Group:
    """Some ranks, and the process groups that connect them."""

    host: dist.ProcessGroup  # gloo
    cards: dist.ProcessGroup | None = None  # NCCL; without it, tensors travel through host memory
    check: Callable[[], None] = lambda: None  # called before each exchange; raises on every rank if one has failed

    @property
    def rank(self) -> int:
        return self.host.rank()

    @property
    def size(self) -> int:
        return self.host.size()

    def swap(self, flat: Tensor, sent: Sequence[int], received: Sequence[int]) -> Callable[[], Tensor]:
        """Starts an all-to-all. Rank i is sent the next `sent[i]` elements of `flat`, and sends `received[i]`.

        Returns a function that waits for the received elements, and gives them as one tensor in rank order.
        """
        device = flat.device
        dtype = flat.dtype
        direct = self.cards is not None
        outgoing = (flat if direct else flat.cpu()).view(torch.uint8)
        sizes_in = [count * dtype.itemsize for count in received]
        sizes_out = [count * dtype.itemsize for count in sent]
        incoming = outgoing.new_empty(sum(sizes_in))
        self.check()  # after all allocations, so that no rank runs out of memory while the others wait for it
        with detecting_lost_ranks():
            work = dist.all_to_all_single(
                incoming, outgoing, sizes_in, sizes_out, self.cards if direct else self.host, async_op=True
            )

        def wait() -> Tensor:
            with detecting_lost_ranks():
                work.wait()
            return incoming.view(dtype).to(device)

        return wait

    def gather(self, rows: Tensor, counts: Sequence[int]) -> Tensor:
        """The first `counts[rank]` rows of every rank, in order."""
        own = rows[: counts[self.rank]].flatten()
        width = prod(rows.shape[1:])
        sent = [len(own)] * self.size
        received = [count * width for count in counts]
        joined = self.swap(own.repeat(self.size), sent, received)()
        return joined.view(-1, *rows.shape[1:])

    def any(self, flag: bool) -> bool:
        """Whether `flag` is set on any rank."""
        if self.size == 1:
            return flag
        votes = torch.tensor([int(flag)], device="cpu")
        with detecting_lost_ranks():
            dist.all_reduce(votes, group=self.host)
        return bool(votes)
