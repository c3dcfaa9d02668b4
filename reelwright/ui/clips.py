"""The videos in the output folder. The folder is the only record, and only the page that shows is ever read."""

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
    path: Path
    written: int
    job: dict[str, Any]


class ClipIndex:
    def __init__(self) -> None:
        self._read = lru_cache(20_000)(_read)
        self._thumbnail = lru_cache(1000)(_thumbnail)

    def clips(self, folder: Path, words: str = "") -> Iterator[Clip]:
        """Ours only, newest first, whose prompt or name holds all the words."""
        found = []
        with suppress(OSError), os.scandir(folder) as files:
            for file in files:
                with suppress(OSError):  # deleted just now
                    if not file.name.startswith(".") and (file.name.lower().endswith(".mp4") or file.is_dir()):
                        found.append((file.stat().st_mtime_ns, file.name))
        for written, name in sorted(found, reverse=True):
            if clip := self._read(folder / name, written):
                text = f"{clip.job.get('prompt')} {name}".casefold()
                if all(word in text for word in words.casefold().split()):
                    yield clip

    def find(self, folder: Path, name: str | None) -> Clip:
        """`name` comes from the browser, so it must be no path."""
        with suppress(OSError, ValueError):
            path = folder / (name or "")
            if path.name == name != ".." and (clip := self._read(path, path.stat().st_mtime_ns)):
                return clip
        raise UserError("That video is no longer in the output folder. Choose another.")

    def thumbnail(self, clip: Clip) -> str | None:
        """A JPEG in base64."""
        return self._thumbnail(clip.path, clip.written)


def _read(path: Path, written: int) -> Clip | None:
    job = (read_record(path) or {}).get("job")
    return Clip(path, written, job) if isinstance(job, dict) else None


def _thumbnail(path: Path, written: int) -> str | None:
    try:
        width, height = media_size(path)
        scale = min(THUMBNAIL_SIDE / max(width, height), 1)
        (pixels,) = load_video(path, 1, (max(round(width * scale), 1), max(round(height * scale), 1)), limit=1)
    except UserError:
        return None
    Image.fromarray(pixels).save(jpeg := io.BytesIO(), "JPEG", quality=80)
    return base64.b64encode(jpeg.getvalue()).decode()
