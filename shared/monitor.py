"""How a running job reports to its caller, and learns that it is cancelled."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from shared.errors import Cancelled

if TYPE_CHECKING:
    import numpy as np

TOTAL = "total"  # the one entry of `seconds` that holds all the others


@dataclass
class Monitor:
    """Callbacks for a job's progress, notices, previews and cancellation. It also collects notices and times."""

    on_progress: Callable[[str, int, int], None] = lambda stage, done, total: None
    on_notice: Callable[[str], None] = lambda text: None
    is_cancelled: Callable[[], bool] = lambda: False
    on_preview: "Callable[[np.ndarray], None] | None" = None  # uint8 [H, W, 3]; none is made unless this is set
    notices: list[str] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)

    def notice(self, text: str) -> None:
        """Tells the user once, however often the cause recurs."""
        if text not in self.notices:
            self.notices.append(text)
            self.on_notice(text)

    def check(self) -> None:
        """Raises `Cancelled` if the user has stopped the job."""
        if self.is_cancelled():
            raise Cancelled

    def progress(self, stage: str, done: int, total: int) -> None:
        """Reports progress, and raises `Cancelled` if the user has stopped the job."""
        self.on_progress(stage, done, total)
        self.check()

    @contextmanager
    def timed(self, stage: str) -> Iterator[None]:
        """Adds the time spent inside to `seconds[stage]`, less that of the stages inside it. `TOTAL` keeps all."""
        start = time.perf_counter()
        staged_before = self._staged()
        try:
            yield
        finally:
            taken = time.perf_counter() - start
            inner = 0.0 if stage == TOTAL else self._staged() - staged_before
            self.seconds[stage] = self.seconds.get(stage, 0.0) + max(taken - inner, 0.0)

    def _staged(self) -> float:
        return sum(seconds for stage, seconds in self.seconds.items() if stage != TOTAL)
