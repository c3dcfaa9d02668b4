"""The files of the output folder and of its trash, as far as they are known without being opened."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

OWN_FOLDER = ".gallery"  # inside the output folder, so that verdicts travel with it and deleting is only a rename
TRASH = Path(OWN_FOLDER, "trash-1")  # format 1: a folder for each deletion, which holds the videos under their names


class File(NamedTuple):
    """An mp4 or a subfolder, which may be a clip."""

    written: int  # the modification time, in ns
    location: str
    size: int
    is_trashed: bool

    @classmethod
    def at(cls, path: Path, is_trashed: bool) -> "File":
        status = path.stat()
        return cls(status.st_mtime_ns, str(path), status.st_size, is_trashed)

    @property
    def id(self) -> str:
        """The browser's name for the file. It holds no path, and a later file of the same name has another."""
        return hashlib.blake2b(os.fsencode(f"{self.written} {self.size} {self.location}"), digest_size=8).hexdigest()

    @property
    def path(self) -> Path:
        return Path(self.location)

    def is_unchanged(self) -> bool:
        with suppress(OSError):
            return File.at(self.path, self.is_trashed) == self
        return False


def scan(folder: Path) -> dict[str, File]:
    """The files of an output folder and its trash by id, newest first. Raises `OSError` if it cannot be listed."""
    files = _files_in(folder, is_trashed=False)
    for deletion in (folder / TRASH).glob("*"):
        with suppress(OSError):  # restored just now
            files += _files_in(deletion, is_trashed=True)
    return {file.id: file for file in sorted(files, reverse=True)}


def _files_in(folder: Path, is_trashed: bool) -> list[File]:
    files = []
    with os.scandir(folder) as entries:
        for entry in entries:
            with suppress(OSError):  # deleted just now
                if entry.name.startswith("."):
                    continue
                if entry.is_dir():
                    files.append(File.at(Path(entry.path), is_trashed))  # Windows lists a stale time for a folder
                elif entry.name.lower().endswith(".mp4"):
                    status = entry.stat()
                    files.append(File(status.st_mtime_ns, entry.path, status.st_size, is_trashed))
    return files
