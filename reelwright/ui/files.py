"""The only folder that the page serves. It holds uploads, and copies of the results that were asked for."""

import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp

from gradio.processing_utils import save_file_to_cache

from shared.errors import UserError
from shared.folders import data_folder

KEEP_SECONDS = 24 * 3600


def served_folder() -> Path:
    return data_folder() / "cache" / "page"


def remove_leftovers() -> None:
    """Deletes old files that a killed run left. Gradio deletes only those that its own run has seen."""
    for folder in served_folder().glob("*"):
        with suppress(OSError):
            if all(time.time() - path.stat().st_mtime > KEEP_SECONDS for path in (folder, *folder.rglob("*"))):
                shutil.rmtree(folder)


@contextmanager
def naming_uploads() -> Iterator[None]:
    """Shortens an upload's path, in any `UserError`, to the file name that its user knows."""
    try:
        yield
    except UserError as error:
        raise UserError(re.sub(re.escape(str(served_folder())) + r"[/\\]\w+[/\\]", "", str(error))) from error


def is_within(path: str | Path, folder: Path) -> bool:
    """Whether the path lies in the folder, once links and ".." are resolved."""
    return "\0" not in str(path) and Path(path).resolve().is_relative_to(folder.resolve())


def scratch_folder() -> Path:
    """A new, empty folder whose files the page may serve."""
    served_folder().mkdir(parents=True, exist_ok=True)
    return Path(mkdtemp(dir=served_folder()))


def served(path: str | Path) -> str:
    """The path of a copy that the page may serve; a folder becomes a zip. This keeps the output folder private."""
    try:
        if Path(path).is_dir():
            return shutil.make_archive(str(scratch_folder() / Path(path).name), "zip", path)
        return str(path) if is_within(path, served_folder()) else save_file_to_cache(path, str(served_folder()))
    except OSError as error:
        raise UserError(f'"{Path(path).name}" cannot be shown ({error.strerror}). Was it moved or deleted?') from error


@dataclass(frozen=True)
class Playable:
    """A video player's value for `events.follow`. It is lazy, so the file is copied only when it changes."""

    path: str | Path | None

    def __call__(self) -> str | None:
        return served(self.path) if self.path and Path(self.path).is_file() else None
