"""Long work of the page's own process, such as a download. It goes on when the browser is closed."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from filelock import FileLock, Timeout
from markupsafe import Markup

from reelwright.ui import markup
from reelwright.ui.app_state import AppState
from reelwright.ui.markup import tag
from reelwright.ui.wording import on_page
from shared.errors import Cancelled, UserError
from shared.monitor import Monitor

_LOCK_POLL = 0.2


class Activity:
    """A function that runs in a thread, with its progress and its outcome."""

    def __init__(self, title: str, work: Callable[[Monitor], object]) -> None:
        self.title = title
        self.error: str | None = None
        self.was_cancelled = False
        self._progress = ("starting", 0, 0)
        self._cancel = threading.Event()
        self._monitor = Monitor(on_progress=self._on_progress, is_cancelled=self._cancel.is_set)
        self._thread = threading.Thread(target=self._run, args=(work,), daemon=True)
        self._thread.start()

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive()

    @property
    def notices(self) -> list[str]:
        return [on_page(notice) for notice in self._monitor.notices]

    def cancel(self) -> None:
        self._cancel.set()

    def progress_bar(self) -> Markup:
        stage, done, total = self._progress
        text = "Cancelling" if self._cancel.is_set() else stage.capitalize()
        if total:
            text += f": {done:,} of {total:,}"
        return tag("div.rw-progress", tag("span", text), tag("progress", value=done, max=total or 1, aria_label=text))

    def _on_progress(self, stage: str, done: int, total: int) -> None:
        self._progress = stage, done, total

    def _run(self, work: Callable[[Monitor], object]) -> None:
        try:
            work(self._monitor)
        except Cancelled:
            self.was_cancelled = True
        except UserError as error:
            self.error = on_page(str(error))
        except Exception as error:
            logging.getLogger(__name__).exception("%s failed.", self.title)
            self.error = f"{type(error).__name__}: {error}"


def activity_card(activity: Activity, id: str) -> Markup:
    """A running activity with its Cancel button, or a failed one with its error."""
    if activity.is_running:
        title = activity.title
        state = markup.join([activity.progress_bar(), markup.notes(activity.notices[-1:])])
        button = markup.button("Cancel", "cancel", id, f"Cancel: {activity.title}")
    else:
        title = f"{activity.title} failed"
        state = markup.error(activity.error)
        button = markup.button("Dismiss", "dismiss", id)
    return tag("div.rw-job", tag("div.rw-text", tag("p", tag("b", title)), state), tag("div.rw-actions", button))


@contextmanager
def holding_the_card(app: AppState, monitor: Monitor) -> Iterator[None]:
    """Waits until the worker has ended its job and unloaded its model. No job starts until the block is left."""
    lock = FileLock(app.queue.folder / "worker.lock")  # a worker holds it for as long as it lives
    while not lock.is_locked:
        monitor.progress("waiting for the card: a running job ends first", 0, 0)
        app.supervisor.retire_worker()
        with suppress(Timeout):
            lock.acquire(timeout=_LOCK_POLL)
    try:
        monitor.progress("starting", 0, 0)
        yield
    finally:
        lock.release()
