"""The process that owns the GPU. It runs one job at a time, and keeps the model loaded between them."""

import multiprocessing
import os
import signal
import threading
import time
import traceback
from dataclasses import replace
from functools import cached_property
from multiprocessing.connection import Connection
from pathlib import Path

from filelock import FileLock

from reelwright.compare import Comparison, compare
from reelwright.job.options import Job
from reelwright.job.settings import Settings
from reelwright.output import check_writable, clear_leftovers, deliver, read_record
from reelwright.output.whole import is_whole
from reelwright.queue.entry import Made, QueueEntry
from reelwright.queue.kept_inputs import STAGING
from reelwright.queue.lease import Lease
from reelwright.queue.watch import watched
from reelwright.runner import Runner
from shared.errors import Cancelled, UserError
from shared.files import remove
from shared.folders import user_path
from shared.weights.hub import readable_size

IDLE_POLL = 0.2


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
                stop_request.poll(IDLE_POLL)
            elif not worker.run(entry):
                break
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

    def recover(self) -> None:
        """Deals with all that a dead worker left. Call it only with the worker's lock held."""
        self._lease.recover()
        clear_leftovers()
        self._lease.queue.clear_leftovers(user_path(self._settings.output_dir))

    def run(self, entry: QueueEntry) -> bool:
        """Renders an entry, unless that is done, and saves its files. Returns whether this process may go on."""
        lease = self._lease
        outputs = user_path(self._settings.output_dir)
        staging = lease.queue.folder / entry.folder / STAGING
        try:
            check_writable(outputs)
            made = entry.made
            if not made or not all((staging / file).exists() for file in made.files):
                made = _found_video(entry, staging) or self._make(entry, staging)
                lease.keep(made)
            saved = [deliver(staging / file, outputs / file, repeatable=True) for file in made.files]
            lease.finish("done", saved[0])
            remove(staging)
        except Cancelled:
            lease.finish("cancelled")
        except UserError as error:
            lease.finish("failed", error=str(error))
        except Exception as error:
            traceback.print_exc()
            lease.finish("failed", error=f"{type(error).__name__}: {error}")
            return False
        # A comparison catches each run's errors, so a CUDA fault may have happened although the entry is done.
        return entry.variants is None

    @cached_property
    def _runner(self) -> Runner:
        return Runner(self._settings)

    def _make(self, entry: QueueEntry, staging: Path) -> Made:
        """Renders a job or a comparison into `staging`."""
        if entry.is_damaged:
            raise UserError("This job is damaged in the queue's file, and cannot be read. Remove it, and add it again.")
        remove(staging)
        runner = self._runner
        job = Job.parse(entry.job)
        start = time.monotonic()
        runner.settings = self._settings.changed(output_dir=str(staging))
        with watched(self._lease, entry.id) as monitor:
            if entry.variants:
                comparison = compare(runner, job, entry.variants.sweep, monitor)
                files = [comparison.video, *(row.result.output for row in comparison.rows)]
                if not any(files):
                    raise UserError(str(comparison.reference.result.error))
                attention = None
                table = _table(comparison)
            else:
                # The mark keeps two jobs with the same options from being taken for one that was delivered twice.
                result = runner.run(replace(runner.prepare(job), mark=entry.folder), monitor)
                files = [result.output]
                attention = result.attention
                table = []
        return Made(
            files=[str(file.relative_to(staging)) for file in files if file],
            seconds=time.monotonic() - start,
            attention=attention,
            notices=monitor.notices,
            table=table,
        )


def _found_video(entry: QueueEntry, staging: Path) -> Made | None:
    """The video of a worker that died before it could tell the queue. Its saved latents may be gone by then."""
    if not entry.variants:
        for path in staging.glob("[!.]*"):
            if record := read_record(path):
                return Made(files=[path.name], seconds=0, attention=record.get("attention"))
            if entry.job.get("metadata") == "none" and is_whole(path, frames=1):  # a folder appears whole or not at all
                return Made(files=[path.name], seconds=0)
    return None


def _table(comparison: Comparison) -> list[list[str]]:
    """A comparison's figures as the page shows them, headings first."""
    rows = [
        [
            row.value,
            "" if row.seconds is None else f"{row.seconds:.1f} s",
            readable_size(row.peak_memory) if row.peak_memory else "",
            comparison.closeness(row),
            row.result.error or f"Ran with attention {row.result.attention}.",
        ]
        for row in comparison.rows
    ]
    return [[comparison.heading, "Denoising", "Peak memory", "PSNR", "Note"], *rows]
