"""The queue's SQLite file. Any thread of any process may open a transaction on it."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import chain
from pathlib import Path

from shared.errors import UserError

_VERSION_1 = [
    """CREATE TABLE entries (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        position INTEGER NOT NULL,
        status TEXT NOT NULL DEFAULT 'waiting',
        job TEXT NOT NULL,
        variants TEXT,
        notices TEXT NOT NULL,
        folder TEXT NOT NULL,
        worker TEXT,
        progress TEXT,
        made TEXT,
        output TEXT,
        error TEXT,
        cancelling INTEGER NOT NULL DEFAULT 0,
        interrupted INTEGER NOT NULL DEFAULT 0
    )""",
    "CREATE INDEX by_status ON entries (status, position)",
    "CREATE TABLE state AS SELECT 0 AS paused",
]
_VERSION_2 = [
    "ALTER TABLE entries ADD COLUMN source TEXT",
    "ALTER TABLE entries ADD COLUMN run_notices TEXT NOT NULL DEFAULT '[]'",
    "ALTER TABLE entries ADD COLUMN held_until REAL NOT NULL DEFAULT 0",
]
_MIGRATIONS = [_VERSION_1, _VERSION_2]  # each makes its version from the one before
VERSION = len(_MIGRATIONS)


class Database:
    """The file that holds the queue. Opening it creates or updates the tables, and refuses a newer format."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self.transaction() as db:
            (version,) = db.execute("PRAGMA user_version").fetchone()
            if version > VERSION:
                raise UserError(
                    f'The queue "{path}" has format version {version}, and this Reelwright reads up to {VERSION}. '
                    "Update Reelwright."
                )
            if version < VERSION:
                for statement in chain(*_MIGRATIONS[version:], [f"PRAGMA user_version = {VERSION}"]):
                    db.execute(statement)

    @contextmanager
    def transaction(self, writes: bool = True) -> Iterator[sqlite3.Connection]:
        """A connection of its own, in a transaction that commits on success. Writers wait their turn."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self.path, timeout=60, isolation_level=None)) as db, db:
                db.row_factory = sqlite3.Row
                db.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
                yield db
        except (sqlite3.DatabaseError, OSError) as error:
            raise UserError(
                f'The queue "{self.path}" cannot be used: {error}. Check the free space. If the file is damaged, '
                "move it away to start an empty queue."
            ) from error
