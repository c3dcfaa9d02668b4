"""The process that owns the GPU. It renders one job while it saves the one before, and keeps the model loaded."""

import multiprocessing
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from multiprocessing.connection import Connection
from pathlib import Path

from filelock import FileLock

from reelwright.compare import run_grid
from reelwright.finishing.files import prepare_file, run_file
from reelwright.job.options import Job
from reelwright.job.settings import Settings
from reelwright.output import check_writable, clear_leftovers, deliver, read_record
from reelwright.output.whole import is_whole
from reelwright.queue.comparisons import grid_of, keep_record, table_of
from reelwright.queue.entry import Made, QueueEntry, Variants
from reelwright.queue.kept_inputs import STAGING
from reelwright.queue.lease import Lease
from reelwright.queue.watch import watched
from reelwright.runner import LOOK_AHEAD, Runner
from shared.background import Background
from shared.errors import Cancelled, UserError
from shared.files import remove
from shared.folders import user_path
from shared.monitor import TOTAL, Monitor

IDLE_POLL = 0.2

Rendered = Callable[[], Made]  # waits until an entry's files are whole in its folder, and lists them


def work(lease: Lease, settings: Settings, stop_request: Connection) -> None:
    """The worker's main loop. It ends with the app, after a fault, or between jobs if `stop_request` has a message."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the app handles Ctrl+C, and records it as a shutdown
    threading.Thread(target=_exit_with_the_app, daemon=True).start()
    # The system frees the lock when its holder dies. A second app's worker waits here, with nothing loaded.
    with FileLock(lease.queue.folder / "worker.lock"):
        worker = QueueWorker(lease, settings)
        worker.recover()
        while not stop_request.poll():
            entry = lease.claim()
            if not entry:
                worker.wait()
                stop_request.poll(IDLE_POLL)
            elif not worker.start(entry):
                break
        worker.wait()
        os._exit(0)  # with the lock held, so the next worker finds the GPU free; a normal exit can hang in CUDA


def _exit_with_the_app() -> None:
    """Waits for the parent process to end, and then ends this one."""
    if app := multiprocessing.parent_process():
        app.join()
        os._exit(1)


class QueueWorker:
    """Runs the queue's entries on one `Runner`."""

    def __init__(self, lease: Lease, settings: Settings) -> None:
        self._lease = lease
        self._settings = settings
        self._saver = Background("saver")

    def recover(self) -> None:
        """Deals with all that a dead worker left. Call it only with the worker's lock held."""
        self._lease.recover()
        clear_leftovers()
        self._lease.queue.clear_leftovers(user_path(self._settings.output_dir))

    def run(self, entry: QueueEntry) -> bool:
        """Renders an entry, unless that is done, and saves its files. Returns whether this process may go on."""
        may_go_on = self.start(entry)
        self.wait()
        return may_go_on

    def start(self, entry: QueueEntry) -> bool:
        """Like `run`, but returns as soon as the card is free. A thread saves the files and then ends the entry."""
        staging = self._lease.queue.folder / entry.folder / STAGING
        # A comparison catches each run's errors, so a CUDA fault may have happened although the entry is done.
        may_go_on = entry.variants is None
        try:
            check_writable(user_path(self._settings.output_dir))
            made = _made_before(entry, staging)
            rendered = (lambda: made) if made else self._make(entry, staging)
        except Exception as error:
            _end_with(error, self._lease)
            return may_go_on and isinstance(error, Cancelled | UserError)
        self._saver.submit(partial(self._save, self._lease.hand_over(), entry, rendered, staging))
        return may_go_on

    def wait(self) -> None:
        """Returns once every entry that was started has ended."""
        self._saver.wait()

    def _save(self, lease: Lease, entry: QueueEntry, rendered: Rendered, staging: Path) -> None:
        """Moves an entry's files to the output folder once they are whole, and marks it as done."""
        outputs = user_path(self._settings.output_dir)
        try:
            made = rendered()
            lease.keep(made)
            saved = [deliver(staging / file, outputs / file, repeatable=True) for file in made.files]
            if entry.variants:
                keep_record(entry, made, saved[0])
            lease.finish("done", saved[0])
            remove(staging)
        except Exception as error:
            _end_with(error, lease)

    @cached_property
    def _runner(self) -> Runner:
        return Runner(self._settings)

    def _make(self, entry: QueueEntry, staging: Path) -> Rendered:
        """Renders a job or a comparison, or finishes a video, into `staging`."""
        if entry.is_damaged:
            raise UserError("This job is damaged in the queue's file, and cannot be read. Remove it, and add it again.")
        remove(staging)
        job = Job.parse(entry.job)
        self._runner.settings = self._settings.changed(output_dir=str(staging))
        with watched(self._lease, entry.id) as monitor:
            if entry.source:
                return self._finish(Path(entry.source), job, monitor)
            if entry.variants:
                return self._compare(job, entry.variants, staging, monitor)
            return self._render(job, entry, monitor)

    def _render(self, job: Job, entry: QueueEntry, monitor: Monitor) -> Rendered:
        start = time.monotonic()
        # The mark keeps two jobs with the same options from being taken for one that was delivered twice.
        task = replace(self._runner.prepare(job), mark=entry.folder)
        pending = self._runner.start(task, monitor, later_jobs=self._waiting_jobs())

        def rendered() -> Made:
            result = pending()
            assert result.output
            seconds = time.monotonic() - start
            return Made(files=[result.output.name], seconds=seconds, attention=result.attention, notices=result.notices)

        return rendered

    def _compare(self, job: Job, variants: Variants, staging: Path, monitor: Monitor) -> Rendered:
        start = time.monotonic()
        comparison = run_grid(self._runner, grid_of(self._runner, job, variants), monitor)
        files = [comparison.video, *(row.result.output for row in comparison.rows)]
        if not any(files):
            raise UserError(str(comparison.reference.result.error))
        made = Made(
            files=[str(file.relative_to(staging)) for file in files if file],
            seconds=time.monotonic() - start,
            notices=monitor.notices,
            table=table_of(comparison),
        )
        return lambda: made

    def _finish(self, video: Path, options: Job, monitor: Monitor) -> Rendered:
        task = prepare_file(video, options, self._runner.settings, self._runner.machine)
        if task.finishing.uses_networks:
            self._runner.evict_blocks()
        result = run_file(task, monitor)
        assert result.output
        made = Made(files=[result.output.name], seconds=result.seconds[TOTAL], notices=result.notices)
        return lambda: made

    def _waiting_jobs(self) -> Iterator[Job]:
        """The jobs that are next in the queue, but for those that are invalid or only finish a video."""
        for entry in self._lease.queue.entries("waiting", limit=LOOK_AHEAD):
            if not entry.source:
                with suppress(UserError):
                    yield Job.parse(entry.job)


def _end_with(error: Exception, lease: Lease) -> None:
    """Ends the lease's entry as cancelled or as failed."""
    if isinstance(error, Cancelled):
        lease.finish("cancelled")
    elif isinstance(error, UserError):
        lease.finish("failed", error=str(error))
    else:
        traceback.print_exception(error)
        lease.finish("failed", error=f"{type(error).__name__}: {error}")


def _made_before(entry: QueueEntry, staging: Path) -> Made | None:
    """The entry's files, if an earlier attempt has rendered them all."""
    if entry.made and all((staging / file).exists() for file in entry.made.files):
        return entry.made
    return _found_video(entry, staging)


def _found_video(entry: QueueEntry, staging: Path) -> Made | None:
    """The video of a worker that died before it could tell the queue. Its saved latents may be gone by then."""
    if not entry.variants:
        for path in staging.glob("[!.]*"):
            if record := read_record(path):
                return Made(files=[path.name], seconds=0, attention=record.get("attention"))
            if entry.job.get("metadata") == "none" and is_whole(path, frames=1):  # a folder appears whole or not at all
                return Made(files=[path.name], seconds=0)
    return None
