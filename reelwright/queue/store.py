"""The queue's operations for the web page and the API: add, edit, move, cancel and list jobs."""

import json
import secrets
import shutil
import sqlite3
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from reelwright.job.options import Job
from reelwright.queue.database import Database
from reelwright.queue.entry import QueueEntry, Status, Variants
from reelwright.queue.kept_inputs import SOURCE, clear_unnamed, has_inputs, note_video, remove_work
from shared.errors import UserError
from shared.files import atomic, remove
from shared.folders import data_folder

LAST = "(SELECT coalesce(max(position), 0) + 1 FROM entries)"
HOLD_SECONDS = 3600
_RESET = "status = 'waiting', error = NULL, run_notices = '[]', cancelling = 0, interrupted = 0"
_EDITABLE: tuple[Status, ...] = ("waiting", "failed", "cancelled")


class _NewEntry(NamedTuple):
    job: Job
    notices: Sequence[str]
    variants: Variants | None = None
    video: Path | None = None  # to finish


class Queue:
    """The saved list of jobs. Every change is one transaction, so a kill at any moment leaves it consistent."""

    def __init__(self) -> None:
        self.folder = data_folder() / "queue"
        self.database = Database(self.folder / "queue.sqlite")

    def add(self, job: Job, notices: Sequence[str] = (), variants: Variants | None = None) -> int:
        """Queues a job and returns its id. The job must be resolved, so that its seed and its preset are fixed."""
        return self._add([_NewEntry(job, notices, variants)])[0]

    def add_all(self, jobs: Iterable[tuple[Job, Sequence[str]]]) -> list[int]:
        """Queues resolved jobs, each with its notices: all of them or none. Returns their ids."""
        return self._add([_NewEntry(job, notices) for job, notices in jobs])

    def add_finishing(self, options: Job, videos: Iterable[tuple[Path, Sequence[str]]]) -> list[int]:
        """Queues the finishing of videos that exist, each with its notices: all of them or none."""
        return self._add([_NewEntry(options, notices, video=video) for video, notices in videos])

    def hold(self, id: int) -> QueueEntry:
        """Keeps a job from starting while it is edited. The hold lapses, since the editor may have closed the page."""
        with self.database.transaction() as db:
            _find(db, id, "edited", *_EDITABLE)
            db.execute("UPDATE entries SET held_until = ? WHERE id = ?", (time.time() + HOLD_SECONDS, id))
            return _find(db, id)

    def release(self, id: int) -> None:
        """Ends a hold. A job that is not held, or is gone, is left alone."""
        with self.database.transaction() as db:
            db.execute("UPDATE entries SET held_until = 0 WHERE id = ?", (id,))

    def edit(self, id: int, job: Job, notices: Sequence[str] = ()) -> None:
        """Replaces a job and releases it. A waiting job keeps its place, and a failed or cancelled one waits again."""
        with self._copy_inputs(job) as (saved, folder), self.database.transaction() as db:
            old = _find(db, id, "edited", *_EDITABLE)
            db.execute(
                f"""UPDATE entries SET {_RESET}, held_until = 0, made = NULL, source = NULL,
                job = ?, folder = ?, notices = ? WHERE id = ?""",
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
            entry = _find(db, id, "removed", "waiting", "done", "failed", "cancelled")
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
                remove_work(self.folder / row["folder"])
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

    def comparisons(self) -> list[QueueEntry]:
        """The entries that are comparisons, newest first."""
        rows = self._read("SELECT * FROM entries WHERE variants IS NOT NULL ORDER BY id DESC")
        return [QueueEntry.from_row(row) for row in rows]

    def counts(self) -> dict[str, int]:
        """The number of entries, by status."""
        return {row[0]: row[1] for row in self._read("SELECT status, count() FROM entries GROUP BY status")}

    def _let_go(self, entry: QueueEntry) -> None:
        """Deletes the folder of an entry that was removed, but for inputs that its video names."""
        folder = self.folder / entry.folder
        if entry.output and has_inputs(folder):
            remove_work(folder)
            note_video(folder, entry.output)
        else:
            remove(folder)

    def _read(self, query: str, *values: Any) -> list[sqlite3.Row]:
        with self.database.transaction(writes=False) as db:
            return db.execute(query, values).fetchall()

    def _add(self, entries: Sequence[_NewEntry]) -> list[int]:
        rows = []
        insert = f"""INSERT INTO entries (position, job, folder, notices, variants, source)
            VALUES ({LAST}, ?, ?, ?, ?, ?)"""
        with ExitStack() as copies:
            for job, notices, variants, video in entries:
                saved, folder = copies.enter_context(self._copy_inputs(job))
                source = _copy(video, self.folder / folder / SOURCE) if video else None
                rows.append((saved, folder, json.dumps(notices), variants and variants.model_dump_json(), source))
            with self.database.transaction() as db:
                return [int(db.execute(insert, row).lastrowid or 0) for row in rows]

    @contextmanager
    def _copy_inputs(self, job: Job) -> Iterator[tuple[str, str]]:
        """Copies the job's images, videos and sound, but no weights, into a new folder of the queue.

        Yields the job as JSON, with the paths of the copies, and that folder.
        """
        folder = f"jobs/{secrets.token_hex(8)}"

        @cache  # shots may share an image
        def copy(source: str) -> str:
            return _copy(Path(source), self.folder / folder / secrets.token_hex(4))

        try:
            stored = job.with_media(copy).model_copy(update={"preset": None})
            yield json.dumps(stored.given()), folder
        except UserError:
            remove(self.folder / folder)
            raise


def _copy(source: Path, folder: Path) -> str:
    """Copies a file or a folder into `folder`, and returns the path of the copy."""
    target = folder / source.name
    try:
        with atomic(target) as partial:
            if source.is_dir():
                shutil.copytree(source, partial)
            else:
                shutil.copyfile(source, partial)
    except OSError as error:
        raise UserError(f'"{source}" cannot be copied to the queue: {error}. Check the free space.') from error
    return str(target)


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
