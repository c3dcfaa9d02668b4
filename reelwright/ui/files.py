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
    """Gradio deletes only the files that its own run has seen, so those of a killed one would stay for ever."""
    for folder in served_folder().glob("*"):
        with suppress(OSError):
            if all(time.time() - path.stat().st_mtime > KEEP_SECONDS for path in (folder, *folder.rglob("*"))):
                shutil.rmtree(folder)


@contextmanager
def naming_uploads() -> Iterator[None]:
    """An error calls an upload by the name that its user knows, without the folder that it landed in."""
    try:
        yield
    except UserError as error:
        raise UserError(re.sub(re.escape(str(served_folder())) + r"[/\\]\w+[/\\]", "", str(error))) from error


def is_within(path: str | Path, folder: Path) -> bool:
    return "\0" not in str(path) and Path(path).resolve().is_relative_to(folder.resolve())


def scratch_folder() -> Path:
    served_folder().mkdir(parents=True, exist_ok=True)
    return Path(mkdtemp(dir=served_folder()))


def served(path: str | Path) -> str:
    """Serving a copy keeps the output folder, and whatever else lies in it, private. A folder becomes a zip."""
    try:
        if Path(path).is_dir():
            return shutil.make_archive(str(scratch_folder() / Path(path).name), "zip", path)
        return str(path) if is_within(path, served_folder()) else save_file_to_cache(path, str(served_folder()))
    except OSError as error:
        raise UserError(f'"{Path(path).name}" cannot be shown ({error.strerror}). Was it moved or deleted?') from error


@dataclass(frozen=True)
class Playable:
    """A player's value, put off so that the file is copied only when it is not showing already."""

    path: str | Path | None

    def __call__(self) -> str | None:
        return served(self.path) if self.path and Path(self.path).is_file() else None
