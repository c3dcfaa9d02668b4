"""Ranks that hand each other tensors. Every exchange is one all-to-all, so sizes need not be equal."""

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
def reaching() -> Iterator[None]:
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
    host: dist.ProcessGroup  # gloo
    cards: dist.ProcessGroup | None = None  # NCCL; without it, tensors travel through host memory
    check: Callable[[], None] = lambda: None  # raises on all ranks alike if one has failed

    @property
    def rank(self) -> int:
        return self.host.rank()

    @property
    def size(self) -> int:
        return self.host.size()

    def swap(self, flat: Tensor, sent: Sequence[int], received: Sequence[int]) -> Callable[[], Tensor]:
        """Starts to send each rank its run of `flat`. The result waits for their runs, which come end to end."""
        device, dtype, direct = flat.device, flat.dtype, self.cards is not None
        outgoing = (flat if direct else flat.cpu()).view(torch.uint8)
        sizes_in, sizes_out = ([count * dtype.itemsize for count in counts] for counts in (received, sent))
        incoming = outgoing.new_empty(sum(sizes_in))
        self.check()  # last, so that no rank can run out of memory once the others count on it
        with reaching():
            work = dist.all_to_all_single(
                incoming, outgoing, sizes_in, sizes_out, self.cards if direct else self.host, async_op=True
            )

        def arrived() -> Tensor:
            with reaching():
                work.wait()
            return incoming.view(dtype).to(device)

        return arrived

    def gather(self, rows: Tensor, counts: Sequence[int]) -> Tensor:
        """The first `counts[rank]` rows of every rank, in order."""
        own, width = rows[: counts[self.rank]].flatten(), prod(rows.shape[1:])
        joined = self.swap(own.repeat(self.size), [len(own)] * self.size, [count * width for count in counts])()
        return joined.view(-1, *rows.shape[1:])

    def any(self, flag: bool) -> bool:
        if self.size == 1:
            return flag
        votes = torch.tensor([int(flag)], device="cpu")
        with reaching():
            dist.all_reduce(votes, group=self.host)
        return bool(votes)
