"""Keeps a job within its memory plan, and moves to a smaller plan when the card runs out of memory."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TypeVar

import torch

from reelwright.plan.planner import Plan
from shared.errors import UserError
from shared.memory.device import capped, recognising_oom, release
from shared.memory.pinning import PinningRefused, pinned_memory
from shared.monitor import Monitor

T = TypeVar("T")


class Budget:
    """A job's current plan. It may change while the job runs, so read `plan` afresh each time."""

    def __init__(self, plan: Plan, device: torch.device, monitor: Monitor) -> None:
        self.plan = plan.pinning_at_most(pinned_memory.learned_limit)
        self._device = device
        self._monitor = monitor
        pinned_memory.planned_limit = plan.machine.budget.pinnable

    def enforced(self) -> AbstractContextManager[None]:
        """A context in which allocating more VRAM than the plan allows raises `torch.OutOfMemoryError`."""
        limits = self.plan.machine.budget
        return capped(self._device, limits.vram - limits.context)

    def retry_on_oom(self, work: Callable[[], T]) -> T:
        """Calls `work`, and calls it again under a smaller plan each time it runs out of memory."""
        while True:
            try:
                with recognising_oom():
                    return work()
            except PinningRefused:
                self.plan = self.plan.pinning_at_most(pinned_memory.learned_limit)
                self._monitor.notice("The system refused to pin more RAM, so the job goes on with less of it pinned.")
            except torch.OutOfMemoryError as error:
                smaller = self.plan.smaller()
                if smaller is None:
                    raise UserError(
                        "The card ran out of memory even on the smallest plan. Close other programs that use it, or "
                        "choose a smaller size or fewer frames."
                    ) from error
                self.plan = smaller
                self._monitor.notice("The card ran out of memory, so the job goes on from its last step with less.")
            release(self._device)  # only here, since the exception kept the failed attempt's tensors alive
