"""Keeps the records and thumbnails of videos on disk, so that a restart need not open every video again."""

import json
import os
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from shared.files import remove
from shared.folders import data_folder

VERSION = 1
_TABLE = "CREATE TABLE IF NOT EXISTS clips (id TEXT PRIMARY KEY, folder BLOB, record TEXT, thumbnail BLOB)"


class ClipCache:
    """An SQLite file, keyed by the ids of files. Losing it only costs time, so nothing here raises."""

    def __init__(self) -> None:
        self.path = data_folder() / "cache" / f"gallery-{VERSION}.sqlite"

    def records(self, folder: Path) -> Iterator[tuple[str, dict[str, Any]]]:
        """The id and the record of each clip that was last seen in an output folder."""
        for id, record in self._run("SELECT id, record FROM clips WHERE folder = ?", [(os.fsencode(folder),)]):
            with suppress(ValueError):
                yield id, json.loads(record)

    def add(self, folder: Path, records: Mapping[str, dict[str, Any]]) -> None:
        rows = [(id, os.fsencode(folder), json.dumps(record)) for id, record in records.items()]
        self._run("INSERT OR IGNORE INTO clips (id, folder, record) VALUES (?, ?, ?)", rows)

    def forget(self, ids: Iterable[str]) -> None:
        self._run("DELETE FROM clips WHERE id = ?", [(id,) for id in ids])

    def thumbnail(self, id: str) -> bytes | None:
        rows = self._run("SELECT thumbnail FROM clips WHERE id = ?", [(id,)])
        return rows[0][0] if rows else None

    def add_thumbnail(self, id: str, jpeg: bytes) -> None:
        self._run("UPDATE clips SET thumbnail = ? WHERE id = ?", [(jpeg, id)])

    def _run(self, statement: str, rows: list[tuple[Any, ...]]) -> list[Any]:
        """Runs a statement for each row of values, in one transaction, and returns what it selected."""
        if not rows:
            return []
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self.path)) as db, db:
                db.execute("PRAGMA synchronous = OFF")
                db.execute(_TABLE)
                return [found for values in rows for found in db.execute(statement, values)]
        except (sqlite3.OperationalError, OSError):  # the file is locked, or the disk is full
            return []
        except sqlite3.DatabaseError:  # the file is damaged
            remove(self.path)
            return []
