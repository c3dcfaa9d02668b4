"""One worker's changes to the queue, from its start to its death."""

import secrets
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from reelwright.queue.entry import Made, Progress, QueueEntry, Status
from reelwright.queue.store import LAST, Queue

_CRASHED_TWICE = "Reelwright stopped twice while it ran this job. Check the free memory, then retry."


@dataclass(frozen=True)
class Lease:
    queue: Queue
    token: str = field(default_factory=lambda: secrets.token_hex(8))

    def recover(self) -> None:
        """Settles what a dead worker left. Only the holder of the worker's lock may call this."""
        with self.queue.database.transaction() as db:
            for change, condition in [
                ("status = 'waiting'", "made IS NOT NULL"),  # only its saving is left
                ("status = 'cancelled', error = NULL", "cancelling"),
                ("status = 'failed'", "error IS NOT NULL"),
                ("status = 'failed', error = :twice", "interrupted"),
                ("status = 'waiting', interrupted = 1", "1"),
            ]:
                query = f"UPDATE entries SET {change}, progress = NULL WHERE status = 'running' AND {condition}"
                db.execute(query, {"twice": _CRASHED_TWICE})

    def claim(self) -> QueueEntry | None:
        with self.queue.database.transaction() as db:
            rows = db.execute(
                """UPDATE entries SET status = 'running', worker = ?, error = NULL WHERE id = (
                    SELECT id FROM entries, state WHERE status = 'waiting' AND NOT paused ORDER BY position LIMIT 1
                ) RETURNING *""",
                (self.token,),
            ).fetchall()
        return QueueEntry(**rows[0]) if rows else None

    def report(self, progress: Progress) -> None:
        self._update("progress = ?", progress.model_dump_json())

    def keep(self, made: Made) -> None:
        self._update("made = ?", made.model_dump_json())

    def finish(self, status: Status, output: Path | None = None, error: str | None = None) -> None:
        changes = f"status = ?, output = ?, error = ?, progress = NULL, position = {LAST}"
        self._update(changes, status, str(output) if output else None, error)

    def record_crash(self, error: str) -> None:
        """The worker died while its app lived, so the job is the suspect, and `recover` will fail it."""
        self._update("error = ?", error)

    def record_shutdown(self) -> None:
        """The app was stopped on purpose, which does not count against the job."""
        self._update("interrupted = 0")

    def _update(self, changes: str, *values: Any) -> None:
        with self.queue.database.transaction() as db:
            db.execute(f"UPDATE entries SET {changes} WHERE status = 'running' AND worker = ?", (*values, self.token))
