"""The processes that torchrun started on one host. Rank 0 sends requests, and the others follow."""

import os
import sys
from collections.abc import Sequence
from datetime import timedelta
from functools import cache
from typing import Any

import torch
from torch import distributed as dist

from shared.parallel.group import Group, RankLost, detecting_lost_ranks
from shared.parallel.layout import spans

EXCHANGE_TIMEOUT = timedelta(minutes=30)  # for a rank that is alive but silent; a dead one is noticed at once
IDLE_TIMEOUT = timedelta(days=20)  # for the next request, while rank 0 downloads or decodes


class World:
    """This process's connection to all ranks (`everyone`), and to its half of them (`half`)."""

    def __init__(self) -> None:
        if sys.platform == "linux":  # nothing has to come from another host
            for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                os.environ.setdefault(name, "lo")
        self.rank = int(os.environ["RANK"])
        self.lost = False  # true during an exchange, so it stays true if the exchange fails midway
        with detecting_lost_ranks():
            dist.init_process_group("gloo", timeout=IDLE_TIMEOUT if self.rank else EXCHANGE_TIMEOUT)
            ranks = dist.get_world_size()
            self.everyone = _group_of(range(ranks))
            # Each rank has to make every group, even one that it is no member of.
            halves = {team: _group_of(team) for team in spans(ranks, 2) if team}
        self.half = next(group for team, group in halves.items() if self.rank in team)

    def order(self, order: Any = None) -> Any:
        """Broadcasts rank 0's request, and returns it on every rank. The other ranks pass nothing."""
        if self.lost:
            raise RankLost("A rank was lost in an earlier job. Start again.")
        message = [order]
        self.lost = True
        with detecting_lost_ranks():
            dist.broadcast_object_list(message, src=0)
        self.lost = False
        return message[0]

    def dismiss(self) -> None:
        """On rank 0: tells the other ranks to exit, and disconnects."""
        if not self.lost:
            self.order(None)
            self.leave()

    def leave(self) -> None:
        dist.destroy_process_group()


@cache
def joined_world() -> World:
    """The process's one `World`, since it can join torch.distributed only once."""
    return World()


def _group_of(ranks: Sequence[int]) -> Group:
    """A gloo group of these ranks and, if there are GPUs, an NCCL group, which connects on first use."""
    has_nccl = dist.is_nccl_available() and torch.cuda.is_available()
    host = dist.new_group(list(ranks), EXCHANGE_TIMEOUT, "gloo")
    return Group(host, dist.new_group(list(ranks), EXCHANGE_TIMEOUT, "nccl") if has_nccl else None)
