"""Keeps a worker alive for as long as the app runs."""

import multiprocessing
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Self

from reelwright.job.settings import Settings
from reelwright.queue.lease import Lease
from reelwright.queue.store import Queue
from reelwright.queue.worker import work
from shared.errors import UserError

POLL = 0.1
RESTART_DELAY = 0.5
_STORED_WITH_EACH_JOB = {"attention", "precision"}  # so changing these needs no new worker


class Supervisor:
    """A context manager that starts a worker process, and starts another whenever it ends.

    Leaving it stops the worker, whose job resumes at the next start.
    """

    def __init__(self, queue: Queue, settings: Settings, work: Callable[[Lease, Settings, Connection], None] = work):
        self._queue = queue
        self._settings = settings
        self._work = work
        self._stopping = threading.Event()
        self._settings_lock = threading.Lock()
        self._stop_request: Connection | None = None
        self._is_retiring = False
        self._thread = threading.Thread(target=self._supervise, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        self._thread.join()

    def use(self, settings: Settings) -> None:
        """Applies new settings from the next job on, by asking the worker to exit once its job is done."""
        with self._settings_lock:
            old = self._settings.model_dump(exclude=_STORED_WITH_EACH_JOB)
            new = settings.model_dump(exclude=_STORED_WITH_EACH_JOB)
            self._settings = settings
        if old != new:
            self.retire_worker()

    def retire_worker(self) -> None:
        """Asks the worker to exit once its job is done, which frees the card. Another is then started."""
        with self._settings_lock:
            if self._stop_request and not self._is_retiring:
                self._is_retiring = True
                with suppress(OSError):  # that worker is gone already
                    self._stop_request.send(None)

    def _supervise(self) -> None:
        while not self._stopping.is_set():
            self._run_one_worker()
            self._stopping.wait(RESTART_DELAY)

    def _run_one_worker(self) -> None:
        """Starts a worker, waits until it ends or the app stops, and records which it was."""
        lease = Lease(self._queue)
        context = multiprocessing.get_context("spawn")
        with self._settings_lock:
            stop_request, self._stop_request = context.Pipe(duplex=False)
            self._is_retiring = False
            worker = context.Process(target=self._work, args=(lease, self._settings, stop_request), daemon=True)
            worker.start()
            stop_request.close()
        while worker.is_alive() and not self._stopping.is_set():
            worker.join(POLL)
        worker.kill()
        worker.join()
        with suppress(UserError):  # if this cannot be recorded, the next worker takes it for a crash of the app
            if self._stopping.is_set():
                lease.record_shutdown()
            else:
                lease.record_crash(_cause(worker.exitcode or 0))


def _cause(status: int) -> str:
    """The error for a job whose worker died with this exit status."""
    ending = f"exit status {status}"
    with suppress(ValueError):
        ending = signal.Signals(-status).name
    return f"The worker process died ({ending}), which often means that RAM ran out. Free some memory, then retry."
