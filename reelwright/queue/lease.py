"""The worker's operations on the queue: claim a job, report its progress, finish it, and recover from a crash."""

import json
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from reelwright.queue.entry import Made, Progress, QueueEntry, Status
from reelwright.queue.store import LAST, Queue

_CRASHED_TWICE = "Reelwright stopped twice while it ran this job. Check the free memory, then retry."
# What becomes of a job that a dead worker left running. The first condition that holds decides.
_RECOVERY = [
    ("made IS NOT NULL", "status = 'waiting'"),  # it is rendered, and only needs saving
    ("cancelling", "status = 'cancelled', error = NULL"),
    ("error IS NOT NULL", "status = 'failed'"),  # the supervisor recorded that the worker crashed
    ("interrupted", "status = 'failed', error = :twice"),  # the whole app died, for the second time
    ("1", "status = 'waiting', interrupted = 1"),
]


@dataclass(frozen=True)
class Lease:
    """One worker's access to the queue. Its token marks the job that it claims, so it can change no other."""

    queue: Queue
    token: str = field(default_factory=lambda: secrets.token_hex(8))

    def recover(self) -> None:
        """Requeues, fails or cancels the job that a dead worker left. Call it only with the worker's lock held."""
        with self.queue.database.transaction() as db:
            for row in db.execute("SELECT * FROM entries WHERE status = 'running' AND NOT cancelling").fetchall():
                entry = QueueEntry.from_row(row)
                notices = json.dumps([*entry.run_notices, _interruption(entry)])
                db.execute("UPDATE entries SET run_notices = ? WHERE id = ?", (notices, entry.id))
            for condition, change in _RECOVERY:
                query = f"UPDATE entries SET {change}, progress = NULL WHERE status = 'running' AND {condition}"
                db.execute(query, {"twice": _CRASHED_TWICE})

    def claim(self) -> QueueEntry | None:
        """Marks the next waiting job that is not held as running, and returns it. None if there is none, or a pause."""
        with self.queue.database.transaction() as db:
            rows = db.execute(
                """UPDATE entries SET status = 'running', worker = ?, error = NULL WHERE id = (
                    SELECT id FROM entries, state WHERE status = 'waiting' AND NOT paused AND held_until <= ?
                    ORDER BY position LIMIT 1
                ) RETURNING *""",
                (self.token, time.time()),
            ).fetchall()
        return QueueEntry.from_row(rows[0]) if rows else None

    def report(self, progress: Progress) -> None:
        self._update("progress = ?", progress.model_dump_json())

    def note(self, notices: Sequence[str]) -> None:
        """Stores the running job's notices."""
        self._update("run_notices = ?", json.dumps(notices))

    def hand_over(self) -> "Lease":
        """Moves the running job to a new lease, which saves it while this one claims the next.

        A crash is recorded against this lease, so it is not blamed on a job that was only being saved.
        """
        other = Lease(self.queue)
        self._update("worker = ?, progress = ?", other.token, Progress(stage="save").model_dump_json())
        return other

    def keep(self, made: Made) -> None:
        """Records that the job is rendered, so that a retry only has to save it."""
        self._update("made = ?", made.model_dump_json())

    def finish(self, status: Status, output: Path | None = None, error: str | None = None) -> None:
        """Ends the running job, and moves it to the end of the list."""
        changes = f"status = ?, output = ?, error = ?, progress = NULL, position = {LAST}"
        self._update(changes, status, str(output) if output else None, error)

    def record_crash(self, error: str) -> None:
        """Records that the worker died while the app lived. The job is the likely cause, so `recover` fails it."""
        self._update("error = ?", error)

    def record_shutdown(self) -> None:
        """Records that the app was stopped on purpose, so that this does not count as a crash."""
        self._update("interrupted = 0")

    def _update(self, changes: str, *values: Any) -> None:
        with self.queue.database.transaction() as db:
            db.execute(f"UPDATE entries SET {changes} WHERE status = 'running' AND worker = ?", (*values, self.token))


def _interruption(entry: QueueEntry) -> str:
    """The notice for a job that a dead worker left running."""
    progress = entry.progress
    if entry.made or (progress and progress.stage == "save"):
        return "It was interrupted while it was being saved."
    if progress and progress.total:
        return f"It was interrupted at {progress.done:,} of {progress.total:,} ({progress.stage})."
    return "It was interrupted while it was starting."
