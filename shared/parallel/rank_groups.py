"""The process groups of one job, and the vote by which its ranks all finish or all give up.

A rank that failed would leave the others waiting in their next exchange. So the ranks vote before each exchange, on the
host while the GPUs compute, and the one that failed votes too.
"""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import distributed as dist

from shared.errors import UserError
from shared.monitor import Monitor
from shared.parallel.group import RankLost, detecting_lost_ranks
from shared.parallel.layout import Layout
from shared.parallel.world import World

T = TypeVar("T")


class _OtherRankFailed(Exception):
    """Another rank has failed."""


class RankGroups:
    """This rank's two groups: `team`, whose ranks divide a pass's tokens, and `everyone`."""

    def __init__(self, world: World, layout: Layout, own_cards: bool) -> None:
        """`own_cards` says that each rank has a GPU of its own. NCCL works only then."""
        self._world = world
        self.layout = layout
        self.team = world.half if layout.teams > 1 else world.everyone
        self.everyone = world.everyone
        if not own_cards:
            self.team = replace(self.team, cards=None)
            self.everyone = replace(self.everyone, cards=None)
        self.team = replace(self.team, check=partial(self._check, all_teams=False))
        self.everyone = replace(self.everyone, check=partial(self._check, all_teams=True))

    @contextmanager
    def working(self, monitor: Monitor) -> Iterator[None]:
        """Wraps work that all ranks do. Every rank then gets the notices of all, and raises if any failed."""
        self._world.lost = True  # until every rank has reported
        try:
            yield
            self.everyone.check()
        except _OtherRankFailed:
            pass
        except RankLost:
            raise
        except Exception as error:
            self._vote(failed=True, all_teams=True)
            self._exchange_reports(monitor, self._picklable(error))
            raise
        fault = self._exchange_reports(monitor, None)
        if fault:
            raise fault

    def collect(self, value: T) -> list[T]:
        """The `value` of every rank, in rank order."""
        self.everyone.check()
        return self._collect(value)

    def _collect(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.everyone.size
        with detecting_lost_ranks():
            dist.all_gather_object(values, value, self.everyone.host)
        return values

    def _exchange_reports(self, monitor: Monitor, fault: Exception | None) -> Exception | None:
        """Shares the notices and errors of all ranks, and returns the first error."""
        reports = self._collect((monitor.notices, fault))
        self._world.lost = False
        all_notices = [notice for notices, _ in reports for notice in notices]
        for notice in all_notices:
            monitor.notice(notice)
        return next((fault for _, fault in reports if fault), None)

    def _picklable(self, error: Exception) -> Exception:
        """A copy of `error` that can be sent to other ranks, and that names this one."""
        rank = f"Rank {self.everyone.rank}"
        for kind in (UserError, torch.OutOfMemoryError):
            if isinstance(error, kind):
                return kind(f"{rank}: {error}")
        fault = RuntimeError(f"{rank}: {type(error).__name__}: {error}")
        fault.add_note("".join(traceback.format_exception(error)))
        return fault

    def _check(self, all_teams: bool) -> None:
        if self._vote(failed=False, all_teams=all_teams):
            raise _OtherRankFailed

    def _vote(self, failed: bool, all_teams: bool) -> bool:
        """All-reduces `failed`, and returns whether any rank has failed.

        The two teams run independently, so a team that has failed waits here until the other's next all-rank vote.
        """
        failed = self.team.any(failed)
        if self.layout.teams > 1 and (failed or all_teams):
            return self.everyone.any(failed)
        return failed
