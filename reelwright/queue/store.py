"""The queue's operations for the web page and the API: add, edit, move, cancel and list jobs."""

import json
import secrets
import shutil
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from reelwright.job.options import Job
from reelwright.queue.database import Database
from reelwright.queue.entry import QueueEntry, Status, Variants
from reelwright.queue.kept_inputs import STAGING, clear_unnamed, has_inputs, note_video
from shared.errors import UserError
from shared.files import atomic, remove
from shared.folders import data_folder

LAST = "(SELECT coalesce(max(position), 0) + 1 FROM entries)"
_RESET = "status = 'waiting', error = NULL, cancelling = 0, interrupted = 0"


class Queue:
    """The saved list of jobs. Every change is one transaction, so a kill at any moment leaves it consistent."""

    def __init__(self) -> None:
        self.folder = data_folder() / "queue"
        self.database = Database(self.folder / "queue.sqlite")

    def add(self, job: Job, notices: Sequence[str] = (), variants: Variants | None = None) -> int:
        """Queues a job and returns its id. The job must be resolved, so that its seed and its preset are fixed."""
        with self._copy_inputs(job) as (saved, folder), self.database.transaction() as db:
            added = db.execute(
                f"INSERT INTO entries (position, job, folder, notices, variants) VALUES ({LAST}, ?, ?, ?, ?)",
                (saved, folder, json.dumps(notices), variants.model_dump_json() if variants else None),
            )
            return int(added.lastrowid or 0)

    def edit(self, id: int, job: Job, notices: Sequence[str] = ()) -> None:
        """Replaces an entry's job. A waiting job keeps its place, and a failed or cancelled one waits again."""
        with self._copy_inputs(job) as (saved, folder), self.database.transaction() as db:
            old = _find(db, id, "edited", "waiting", "failed", "cancelled")
            db.execute(
                f"UPDATE entries SET {_RESET}, made = NULL, job = ?, folder = ?, notices = ? WHERE id = ?",
                (saved, folder, json.dumps(notices), id),
            )
        remove(self.folder / old.folder)

    def cancel(self, id: int) -> None:
        """Cancels a waiting job, or asks a running one to stop. A job that has ended is left alone."""
        with self.database.transaction() as db:
            _find(db, id)
            db.execute("UPDATE entries SET cancelling = 1 WHERE id = ? AND status = 'running'", (id,))
            db.execute("UPDATE entries SET status = 'cancelled' WHERE id = ? AND status = 'waiting'", (id,))

    def retry(self, id: int) -> None:
        """Puts a failed or cancelled job at the end of the queue."""
        with self.database.transaction() as db:
            _find(db, id, "retried", "failed", "cancelled")
            db.execute(f"UPDATE entries SET {_RESET}, position = {LAST} WHERE id = ?", (id,))

    def retry_failed(self) -> None:
        with self.database.transaction() as db:
            db.execute(f"UPDATE entries SET {_RESET} WHERE status = 'failed'")

    def move(self, id: int, places: int) -> None:
        """Moves a job among the waiting ones. A negative number of places makes it run sooner."""
        with self.database.transaction() as db:
            _find(db, id, "moved", "waiting")
            rows = db.execute("SELECT id, position FROM entries WHERE status = 'waiting' ORDER BY position").fetchall()
            ids = [row["id"] for row in rows]
            index = ids.index(id)
            ids.pop(index)
            ids.insert(min(max(index + places, 0), len(ids)), id)
            positions = (row["position"] for row in rows)
            db.executemany("UPDATE entries SET position = ? WHERE id = ?", zip(positions, ids, strict=True))

    def remove(self, id: int) -> None:
        """Forgets the job. Its video stays, and so do the inputs that the video names."""
        with self.database.transaction() as db:
            entry = _find(db, id, "removed", "done", "failed", "cancelled")
            db.execute("DELETE FROM entries WHERE id = ?", (id,))
        self._let_go(entry)

    def clear(self) -> None:
        """Removes the jobs that are done or cancelled."""
        with self.database.transaction() as db:
            rows = db.execute("DELETE FROM entries WHERE status IN ('done', 'cancelled') RETURNING *").fetchall()
        for row in rows:
            self._let_go(QueueEntry.from_row(row))

    def clear_leftovers(self, output_folder: Path) -> None:
        """Deletes the drafts of jobs that are done, and the inputs that neither a job nor a video names any more."""
        folders = set(self.folder.glob("jobs/*"))
        for row in self._read("SELECT folder, status FROM entries"):
            folders.discard(self.folder / row["folder"])
            if row["status"] == "done":
                remove(self.folder / row["folder"] / STAGING)
        clear_unnamed(folders, output_folder)

    def pause(self, paused: bool) -> None:
        """Pauses or resumes the queue. A running job still finishes."""
        with self.database.transaction() as db:
            db.execute("UPDATE state SET paused = ?", (paused,))

    def is_paused(self) -> bool:
        return bool(self._read("SELECT paused FROM state")[0]["paused"])

    def get(self, id: int) -> QueueEntry:
        with self.database.transaction(writes=False) as db:
            return _find(db, id)

    def entries(self, *statuses: Status, limit: int = -1, last_first: bool = False) -> list[QueueEntry]:
        """The entries with these statuses, in the queue's order. A limit of -1 means all."""
        marks = ", ".join("?" for _ in statuses)
        order = "DESC" if last_first else "ASC"
        query = f"SELECT * FROM entries WHERE status IN ({marks}) ORDER BY position {order} LIMIT ?"
        return [QueueEntry.from_row(row) for row in self._read(query, *statuses, limit)]

    def last_comparison(self) -> QueueEntry | None:
        rows = self._read("SELECT * FROM entries WHERE variants IS NOT NULL ORDER BY id DESC LIMIT 1")
        return QueueEntry.from_row(rows[0]) if rows else None

    def counts(self) -> dict[str, int]:
        """The number of entries, by status."""
        return {row[0]: row[1] for row in self._read("SELECT status, count() FROM entries GROUP BY status")}

    def _let_go(self, entry: QueueEntry) -> None:
        """Deletes the folder of an entry that was removed, but for inputs that its video names."""
        folder = self.folder / entry.folder
        if entry.output and has_inputs(folder):
            remove(folder / STAGING)
            note_video(folder, entry.output)
        else:
            remove(folder)

    def _read(self, query: str, *values: Any) -> list[sqlite3.Row]:
        with self.database.transaction(writes=False) as db:
            return db.execute(query, values).fetchall()

    @contextmanager
    def _copy_inputs(self, job: Job) -> Iterator[tuple[str, str]]:
        """Copies the job's images, videos and sound, but no weights, into a new folder of the queue.

        Yields the job as JSON, with the paths of the copies, and that folder.
        """
        folder = f"jobs/{secrets.token_hex(8)}"

        def copy(source: str) -> str:
            target = self.folder / folder / secrets.token_hex(4) / Path(source).name
            try:
                with atomic(target) as partial:
                    if Path(source).is_dir():
                        shutil.copytree(source, partial)
                    else:
                        shutil.copyfile(source, partial)
            except OSError as error:
                raise UserError(f'"{source}" cannot be copied to the queue: {error}. Check the free space.') from error
            return str(target)

        try:
            stored = job.with_media(cache(copy)).model_copy(update={"preset": None})  # shots may share an image
            yield json.dumps(stored.given()), folder
        except UserError:
            remove(self.folder / folder)
            raise


def _find(db: sqlite3.Connection, id: int, action: str = "", *statuses: Status) -> QueueEntry:
    """The entry with this id. If `statuses` are given it must have one of them, and `action` words the refusal."""
    row = None
    if 0 < id < 2**63:  # SQLite raises on a larger integer
        row = db.execute("SELECT * FROM entries WHERE id = ?", (id,)).fetchone()
    if row is None:
        raise UserError(f"There is no job {id} in the queue. It may have been removed.")
    if statuses and row["status"] not in statuses:
        raise UserError(f"Job {id} is {row['status']}. Only a job that is {' or '.join(statuses)} can be {action}.")
    return QueueEntry.from_row(row)
