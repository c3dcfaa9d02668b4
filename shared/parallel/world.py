"""The processes that torchrun started on one host. Rank 0 gives the orders."""

import os
import sys
from collections.abc import Sequence
from datetime import timedelta
from functools import cache
from typing import Any

import torch
from torch import distributed as dist

from shared.parallel.group import Group, RankLost, reaching
from shared.parallel.layout import spans

PATIENCE = timedelta(minutes=30)  # for a rank that is alive but silent; a dead one is noticed at once
IDLE = timedelta(days=20)  # for the next order, while rank 0 downloads or decodes


class World:
    def __init__(self) -> None:
        if sys.platform == "linux":  # nothing has to come from another host
            for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                os.environ.setdefault(name, "lo")
        self.rank, self.lost = int(os.environ["RANK"]), False
        with reaching():
            dist.init_process_group("gloo", timeout=IDLE if self.rank else PATIENCE)
            ranks = dist.get_world_size()
            self.everyone = _group_of(range(ranks))
            # Each rank has to make every group, even one that it is no member of.
            halves = {team: _group_of(team) for team in spans(ranks, 2) if team}
        self.half = next(group for team, group in halves.items() if self.rank in team)

    def order(self, order: Any = None) -> Any:
        """Rank 0's, on every rank."""
        if self.lost:
            raise RankLost("A rank was lost in an earlier job. Start again.")
        box, self.lost = [order], True
        with reaching():
            dist.broadcast_object_list(box, src=0)
        self.lost = False
        return box[0]

    def dismiss(self) -> None:
        """Rank 0's last order."""
        if not self.lost:
            self.order(None)
            self.leave()

    def leave(self) -> None:
        dist.destroy_process_group()


@cache
def joined_world() -> World:
    """A process joins torch.distributed once, for life."""
    return World()


def _group_of(ranks: Sequence[int]) -> Group:
    """NCCL connects only when it is first used."""
    has_nccl = dist.is_nccl_available() and torch.cuda.is_available()
    host = dist.new_group(list(ranks), PATIENCE, "gloo")
    return Group(host, dist.new_group(list(ranks), PATIENCE, "nccl") if has_nccl else None)
