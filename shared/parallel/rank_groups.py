"""The ranks at one piece of work, which all finish or all give up.

A rank that failed would leave the others waiting in their next exchange. So they vote before each one, on the host
while the cards compute, and the one that failed votes too.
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
from shared.parallel.group import RankLost, reaching
from shared.parallel.layout import Layout
from shared.parallel.world import World

T = TypeVar("T")


class _Abandoned(Exception):
    """Another rank has failed."""


class RankGroups:
    def __init__(self, world: World, layout: Layout, own_cards: bool) -> None:
        """NCCL serves only ranks that each have a card of their own."""
        self._world, self.layout = world, layout
        self.team, self.everyone = (
            replace(group, cards=group.cards if own_cards else None, check=partial(self._check, wide))
            for group, wide in ((world.half if layout.teams > 1 else world.everyone, False), (world.everyone, True))
        )

    @contextmanager
    def working(self, monitor: Monitor) -> Iterator[None]:
        """Gives every rank the notices of all, and raises on every rank if any failed."""
        self._world.lost = True  # until all are known to have come through
        try:
            yield
            self.everyone.check()
        except _Abandoned:
            pass
        except RankLost:
            raise
        except Exception as error:
            self._vote(failed=True, wide=True)
            self._report(monitor, self._portable(error))
            raise
        if fault := self._report(monitor, None):
            raise fault

    def collect(self, value: T) -> list[T]:
        """Every rank's."""
        self.everyone.check()
        return self._collect(value)

    def _collect(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.everyone.size
        with reaching():
            dist.all_gather_object(values, value, self.everyone.host)
        return values

    def _report(self, monitor: Monitor, fault: Exception | None) -> Exception | None:
        """The first fault of any rank."""
        reports = self._collect((monitor.notices, fault))
        self._world.lost = False
        for notice in (notice for notices, _ in reports for notice in notices):
            monitor.notice(notice)
        return next((fault for _, fault in reports if fault), None)

    def _portable(self, error: Exception) -> Exception:
        """Not every exception survives pickling."""
        rank = f"Rank {self.everyone.rank}"
        for kind in (UserError, torch.OutOfMemoryError):
            if isinstance(error, kind):
                return kind(f"{rank}: {error}")
        fault = RuntimeError(f"{rank}: {type(error).__name__}: {error}")
        fault.add_note("".join(traceback.format_exception(error)))
        return fault

    def _check(self, wide: bool) -> None:
        if self._vote(failed=False, wide=wide):
            raise _Abandoned

    def _vote(self, failed: bool, wide: bool) -> bool:
        """Teams keep their own pace, so one that has failed waits for the other where they next meet."""
        failed = self.team.any(failed)
        return self.everyone.any(failed) if self.layout.teams > 1 and (failed or wide) else failed
