"""The only folder that the page serves by path. It holds uploads, and copies of the results that were asked for."""

import hashlib
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp

from gradio.processing_utils import save_file_to_cache

from reelwright.output import read_record, recorded_job
from shared.errors import UserError
from shared.files import exists, is_file
from shared.folders import data_folder
from shared.media.inputs import VideoReader, media_size
from shared.media.rate import exact_rate
from shared.media.video import write_mp4

KEEP_SECONDS = 24 * 3600
USUAL_FPS = 16  # for a result whose record states no rate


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


def uploaded(path: str) -> Path:
    """A path from the browser, once it is known to be that of an upload."""
    if not is_within(path, served_folder()) or not is_file(Path(path)):
        raise UserError("The file was not uploaded, or is no longer there. Add it again.")
    return Path(path)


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


def playable(path: Path) -> Path:
    """A result as a file that a browser can play: a video itself, or an mp4 that is made once of a folder of frames."""
    if not path.is_dir():
        return path
    try:
        key = hashlib.blake2b(os.fsencode(f"{path.stat().st_mtime_ns} {path}"), digest_size=16).hexdigest()
        preview = served_folder() / key / "preview.mp4"
        if not preview.exists():
            width, height = (max(side - side % 2, 2) for side in media_size(path))  # H.264 needs even sides
            fps = exact_rate(_rate_of_frames(path))
            with closing(VideoReader(path, float(fps), (width, height)).frames()) as frames:
                write_mp4(preview, frames, (width, height), fps, "")
    except OSError as error:
        raise UserError(f'"{path.name}" cannot be played ({error.strerror}). Check the free space.') from error
    return preview


def _rate_of_frames(folder: Path) -> float:
    with suppress(UserError):
        job = recorded_job(read_record(folder) or {})
        return job.output_fps or job.fps or USUAL_FPS
    return USUAL_FPS


@dataclass(frozen=True)
class Playable:
    """A video player's value for `events.follow`. It is lazy, so the file is copied only when it changes."""

    path: str | Path | None

    def __call__(self) -> str | None:
        return served(playable(Path(self.path))) if self.path and exists(self.path) else None
