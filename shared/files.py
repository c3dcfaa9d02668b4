"""File helpers: noticing changes, testing paths that users type, and atomic writes."""

import hashlib
import os
import secrets
import shutil
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def stamp(path: Path) -> list[tuple[str, int, int]]:
    """The name, size and modification time of a file, or of each file directly in a folder.

    It is part of keys that are stored on disk. Changing its form would orphan users' saved latents and caches, and
    make finished batches run again.
    """
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    return [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.is_file()]


def digest(path: Path) -> str:
    """A hash of a file's contents, or of those of a folder's files in order."""
    digests = []
    for name, _, _ in stamp(path):
        with Path(name).open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return ",".join(digests)


def is_file(path: str | Path) -> bool:
    """Like `Path.is_file`, but False for a name that is too long, where pathlib raises."""
    return os.path.isfile(path)  # noqa: PTH113


def is_dir(path: str | Path) -> bool:
    """Like `Path.is_dir`, but False for a name that is too long."""
    return os.path.isdir(path)  # noqa: PTH112


def exists(path: str | Path) -> bool:
    """Like `Path.exists`, but False for a name that is too long."""
    return os.path.exists(path)  # noqa: PTH110


def ends_in(path: Path, name: str) -> bool:
    """Whether a name that a user typed is the end of the path, in any letter case, with or without the suffix."""
    ending = "/" + name.replace("\\", "/").lower()
    return any(spelling.as_posix().lower().endswith(ending) for spelling in (path, path.with_suffix("")))


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a hidden path at which to make a file or a folder, and renames it to `path` on success.

    So a file that has its final name is always complete.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        yield partial
        for file in partial.iterdir() if partial.is_dir() else [partial]:
            with file.open("rb+") as written:
                os.fsync(written.fileno())
        partial.replace(path)
    finally:
        remove(partial)


def remove(path: Path) -> None:
    """Deletes a file or a folder, and ignores any failure."""
    with suppress(OSError):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def trim_folder(folder: Path, cap: int, in_use: Collection[Path]) -> None:
    """Deletes the entries that changed longest ago, until the folder holds at most `cap` bytes or only `in_use`."""
    entries = sorted(folder.glob("*"), key=last_change)
    sizes = [_size(entry) for entry in entries]
    excess = sum(sizes) - cap
    for entry, size in zip(entries, sizes, strict=True):
        if excess > 0 and entry not in in_use:
            remove(entry)
            excess -= size


def _size(entry: Path) -> int:
    with suppress(OSError):  # another process has just deleted it
        return sum(size for _, size, _ in stamp(entry))
    return 0


def last_change(path: Path) -> int:
    """When a file or a folder was last changed, in nanoseconds, or 0 if it is gone."""
    with suppress(OSError):
        return path.stat().st_mtime_ns
    return 0


def days_unchanged(path: Path) -> float:
    """The days since a file or a folder was last changed, or 0 if that cannot be told."""
    try:
        return (time.time() - path.stat().st_mtime) / (24 * 3600)
    except OSError:
        return 0
