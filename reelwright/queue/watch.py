"""Links a running job to the queue from a thread, so that the job itself never waits for the disk."""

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
CANCEL_PATIENCE = 60.0  # then the job is stuck in a call that checks no flag, and the worker goes with it
PREVIEW_SIDE = 512


class _Tracker:
    def __init__(self) -> None:
        self.progress = Progress()
        self._first = 0, 0.0

    def on_progress(self, stage: str, done: int, total: int) -> None:
        now, last = time.monotonic(), self.progress
        if stage != last.stage or done < last.done:
            self._first = done, now  # a resumed job does not start at step 0
        start, since = self._first
        left = (total - done) * (now - since) / (done - start) if done > start else None
        self.progress = Progress(stage=stage, done=done, total=total, seconds_left=left, preview=last.preview)

    def on_preview(self, pixels: np.ndarray) -> None:
        image, jpeg = Image.fromarray(pixels), io.BytesIO()
        image.thumbnail((PREVIEW_SIDE, PREVIEW_SIDE))
        image.save(jpeg, "JPEG", quality=85)
        self.progress = self.progress.model_copy(update={"preview": base64.b64encode(jpeg.getvalue()).decode()})


@contextmanager
def watched(lease: Lease, id: int) -> Iterator[Monitor]:
    tracker, cancelled, ended = _Tracker(), threading.Event(), threading.Event()

    def relay() -> None:
        reported, due = None, 0.0
        while not cancelled.is_set() and not ended.wait(POLL):
            with suppress(UserError):  # a full disk may cost the progress bar, but not the job
                if lease.queue.get(id).cancelling:
                    cancelled.set()
                elif tracker.progress is not reported and time.monotonic() > due:
                    reported, due = tracker.progress, time.monotonic() + REPORT_EVERY
                    lease.report(reported)
        if not ended.wait(CANCEL_PATIENCE):
            os._exit(1)

    thread = threading.Thread(target=relay, daemon=True)
    thread.start()
    try:
        yield Monitor(on_progress=tracker.on_progress, on_preview=tracker.on_preview, is_cancelled=cancelled.is_set)
    finally:
        ended.set()
        thread.join()
