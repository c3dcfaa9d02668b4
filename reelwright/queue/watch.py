"""Saves a running job's progress and polls for its cancellation, in a thread so that the job never waits for SQLite."""

import base64
import io
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from PIL import Image

from reelwright.queue.entry import Progress
from reelwright.queue.lease import Lease
from shared.errors import UserError
from shared.monitor import Monitor

POLL = 0.1
REPORT_EVERY = 0.5
CANCEL_PATIENCE = 60.0  # seconds. A cancelled job that has not stopped by then is stuck, so the worker exits
PREVIEW_SIDE = 512


class _Tracker:
    """Holds a job's latest progress, preview and notices, and estimates the time left in its stage."""

    def __init__(self, earlier_notices: list[str]) -> None:
        self.progress = Progress()
        self.notices = list(earlier_notices)
        self._is_restarting = bool(earlier_notices)  # only an interrupted job has any
        self._first_step = 0  # of this stage; a resumed job does not start at step 0
        self._started_at = 0.0

    def on_progress(self, stage: str, done: int, total: int) -> None:
        now = time.monotonic()
        last = self.progress
        if stage == "denoise" and self._is_restarting:
            self._is_restarting = False
            self.notices.append(f"It went on from step {done:,} of {total:,}." if done else "It began again at step 1.")
        if stage != last.stage or done < last.done:
            self._first_step = done
            self._started_at = now
        steps_timed = done - self._first_step
        left = (total - done) * (now - self._started_at) / steps_timed if steps_timed > 0 else None
        self.progress = Progress(stage=stage, done=done, total=total, seconds_left=left, preview=last.preview)

    def on_preview(self, pixels: np.ndarray) -> None:
        image = Image.fromarray(pixels)
        image.thumbnail((PREVIEW_SIDE, PREVIEW_SIDE))
        jpeg = io.BytesIO()
        image.save(jpeg, "JPEG", quality=85)
        self.progress = self.progress.model_copy(update={"preview": base64.b64encode(jpeg.getvalue()).decode()})


@contextmanager
def watched(lease: Lease, id: int) -> Iterator[Monitor]:
    """A monitor for job `id`. A thread writes its progress and notices to the queue, and reads the cancel flag."""
    tracker = _Tracker(lease.queue.get(id).run_notices)
    cancelled = threading.Event()
    ended = threading.Event()

    def relay() -> None:
        reported = None
        noted = list(tracker.notices)
        due = 0.0
        while not cancelled.is_set() and not ended.wait(POLL):
            with suppress(UserError):  # a full disk may stop the progress bar, but must not fail the job
                if lease.queue.get(id).cancelling:
                    cancelled.set()
                elif tracker.notices != noted:
                    noted = list(tracker.notices)
                    lease.note(noted)
                elif tracker.progress is not reported and time.monotonic() > due:
                    reported = tracker.progress
                    due = time.monotonic() + REPORT_EVERY
                    lease.report(reported)
        if not ended.wait(CANCEL_PATIENCE):
            os._exit(1)

    thread = threading.Thread(target=relay, daemon=True)
    thread.start()
    try:
        yield Monitor(
            on_progress=tracker.on_progress,
            on_notice=tracker.notices.append,
            on_preview=tracker.on_preview,
            is_cancelled=cancelled.is_set,
        )
    finally:
        ended.set()
        thread.join()
        if tracker.notices:
            with suppress(UserError):
                lease.note(tracker.notices)
