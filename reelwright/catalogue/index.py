"""What each of the user's files holds, by its header. The answers are cached in `cache/library.json`.

An answer stands for as long as its file's stamp does. A cache that is damaged, or of another version, counts as empty.
"""

import inspect
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from pydantic import TypeAdapter

from models.family import Contents
from models.registry import FAMILIES
from shared.errors import UserError
from shared.files import atomic, stamp
from shared.folders import data_folder
from shared.weights.containers import Header, UnreadableFile

VERSION = 1  # raise it when the format changes
MAX_ENTRIES = 50_000  # beyond this many, the oldest are forgotten
FOREIGN = "It is no part of a model that Reelwright runs."


@dataclass(frozen=True)
class Entry:
    """One file, or one folder that is a checkpoint."""

    path: Path
    stamp: list[tuple[str, int, int]]
    family: str | None = None
    contents: tuple[Contents, ...] = ()  # a text encoder's file may hold the tokenizer too
    problem: str | None = None  # why it has no contents
    is_readable: bool = True  # False if the system refused to read it, which says nothing about the file

    @property
    def bytes(self) -> int:
        return sum(size for _, size, _ in self.stamp)


@dataclass(frozen=True)
class _Cache:
    """The file's layout."""

    version: int
    code: int  # see `_reading_code`. A newer Reelwright may read a file that this one passed over
    entries: list[Entry]


_CACHE_FORMAT = TypeAdapter(_Cache)


def cache_file() -> Path:
    return data_folder() / "cache" / "library.json"


class Index:
    """The entries of one search. Each file's stamp is checked once, so make a new index for each search."""

    def __init__(self) -> None:
        self._checked: dict[Path, Entry] = {}

    def entries(self, paths: Sequence[Path]) -> list[Entry]:
        """An entry for each path. Only the headers of new and changed files are read."""
        has_news = False
        for path in paths:
            if path not in self._checked:
                cached = self._cached.get(path)
                entry = self._checked[path] = _current(path, cached)
                if entry is not cached and entry.is_readable:
                    self._cached[path] = entry
                    has_news = True
        if has_news:
            self._save()
        return [self._checked[path] for path in paths]

    @cached_property
    def _cached(self) -> dict[Path, Entry]:
        with suppress(OSError, ValueError):
            saved = _CACHE_FORMAT.validate_json(cache_file().read_bytes())
            if (saved.version, saved.code) == (VERSION, _reading_code()):
                return {entry.path: entry for entry in saved.entries}
        return {}

    def _save(self) -> None:
        """Of two processes that save at once, the later one wins. That, or a failure, only costs reading again."""
        # JSON cannot hold a name whose bytes are no text.
        entries = [entry for entry in self._cached.values() if str(entry.path).isprintable()]
        saved = _Cache(VERSION, _reading_code(), entries[-MAX_ENTRIES:])
        with suppress(OSError, ValueError), atomic(cache_file()) as partial:
            partial.write_bytes(_CACHE_FORMAT.dump_json(saved))


@cache
def _reading_code() -> int:
    """A checksum of the stamps of the code that reads headers."""
    readers = Header, *map(type, FAMILIES.values())  # a class from each of its folders
    return zlib.crc32(ascii([stamp(Path(inspect.getfile(reader)).parent) for reader in readers]).encode())


def _current(path: Path, cached: Entry | None) -> Entry:
    """The cached entry if it still stands, or else a new one."""
    try:
        now = stamp(path)
        return cached if cached and cached.stamp == now else _read(path, now)
    except OSError as error:
        return Entry(path, [], problem=str(UnreadableFile.of(path, error)), is_readable=False)


def _read(path: Path, now: list[tuple[str, int, int]]) -> Entry:
    try:
        for name, family in FAMILIES.items():
            if contents := family.read_contents(path):
                return Entry(path, now, name, contents)
    except UserError as error:
        return Entry(path, now, problem=str(error), is_readable=not isinstance(error, UnreadableFile))
    return Entry(path, now, problem=FOREIGN)
