"""The videos in the output folder, for the gallery. There is no database: each is read when it is first needed."""

import base64
import io
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from PIL import Image

from reelwright.output import read_record
from shared.errors import UserError
from shared.media.inputs import load_video, media_size

THUMBNAIL_SIDE = 256


@dataclass(frozen=True)
class Clip:
    """One of our videos, and the job in its record."""

    path: Path
    written: int  # the modification time, in ns
    job: dict[str, Any]


class ClipIndex:
    """Finds clips, and caches their records and thumbnails by path and modification time."""

    def __init__(self) -> None:
        self._read = lru_cache(20_000)(_read)
        self._thumbnail = lru_cache(1000)(_thumbnail)

    def clips(self, folder: Path, words: str = "") -> Iterator[Clip]:
        """Our videos in the folder whose prompt or name holds all the words, newest first."""
        for written, name in sorted(_candidates(folder), reverse=True):
            if clip := self._read(folder / name, written):
                text = f"{clip.job.get('prompt')} {name}".casefold()
                if all(word in text for word in words.casefold().split()):
                    yield clip

    def find(self, folder: Path, name: str | None) -> Clip:
        """The clip with this file name. `name` comes from the browser, so a path is refused."""
        with suppress(OSError, ValueError):
            path = folder / (name or "")
            is_plain_name = path.name == name and name != ".."
            if is_plain_name and (clip := self._read(path, path.stat().st_mtime_ns)):
                return clip
        raise UserError("That video is no longer in the output folder. Choose another.")

    def thumbnail(self, clip: Clip) -> str | None:
        """The first frame as a JPEG in base64, or None if it cannot be read."""
        return self._thumbnail(clip.path, clip.written)


def _candidates(folder: Path) -> list[tuple[int, str]]:
    """The modification time and name of each mp4 and subfolder."""
    found = []
    with suppress(OSError), os.scandir(folder) as files:
        for file in files:
            with suppress(OSError):  # deleted just now
                if not file.name.startswith(".") and (file.name.lower().endswith(".mp4") or file.is_dir()):
                    found.append((file.stat().st_mtime_ns, file.name))
    return found


def _read(path: Path, written: int) -> Clip | None:
    job = (read_record(path) or {}).get("job")
    return Clip(path, written, job) if isinstance(job, dict) else None


def _thumbnail(path: Path, written: int) -> str | None:
    """Makes a thumbnail. `written` is only there to be part of the cache's key."""
    try:
        width, height = media_size(path)
        scale = min(THUMBNAIL_SIDE / max(width, height), 1)
        size = max(round(width * scale), 1), max(round(height * scale), 1)
        (pixels,) = load_video(path, 1, size, limit=1)
    except UserError:
        return None
    jpeg = io.BytesIO()
    Image.fromarray(pixels).save(jpeg, "JPEG", quality=80)
    return base64.b64encode(jpeg.getvalue()).decode()
