"""One video of the gallery, and its settings as text."""

import hashlib
import json
import unicodedata
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import av

from reelwright.job.options import PROMPTS
from reelwright.output import read_record
from reelwright.queue.entry import first_prompt
from reelwright.ui.gallery.folder import File
from shared.media.video import read_comment


@dataclass(frozen=True)
class Clip:
    """A video or a folder of frames, and our record in it. A record may have been edited, so any value may be odd."""

    id: str
    file: File
    record: dict[str, Any]  # empty for a video that has none

    @property
    def job(self) -> dict[str, Any]:
        job: dict[str, Any] = self.record.get("job", {})
        return job

    @cached_property
    def name(self) -> str:
        return self.file.path.name

    @property
    def title(self) -> str:
        return first_prompt(self.job) or self.name

    @cached_property
    def model(self) -> str:
        return file_name(str(self.job.get("model") or ""))

    @cached_property
    def loras(self) -> list[str]:
        """The file names of its LoRAs, those of its shots too."""
        loras = [lora for job in (self.job, *dicts_in(self.job.get("shots"))) for lora in dicts_in(job.get("loras"))]
        return [file_name(str(lora.get("path"))) for lora in loras]

    @cached_property
    def fingerprint(self) -> str:
        """What tells it from another video that had its name. Unlike the id, it survives a move or a copy."""
        size = 0 if self.file.path.is_dir() else self.file.size
        return hashlib.blake2b(json.dumps([size, self.record]).encode(), digest_size=6).hexdigest()

    @cached_property
    def text(self) -> str:
        """Its name and the values of all its settings, for searching."""
        return folded("\n".join([self.name, *words_of(self.job)]))

    def text_of(self, key: str) -> str:
        """One setting's values in the job and its shots, for searching."""
        values = [job.get(key) for job in (self.job, *dicts_in(self.job.get("shots")))]
        if key == "prompt":
            values.append(self.job.get("window_prompts"))
        words = [str(value) for value in values if isinstance(value, bool)]
        return folded("\n".join(words + words_of(values, key)))


def record_of(file: File) -> dict[str, Any] | None:
    """Our record in a file, {} for another video, and None if it is no video. Raises `OSError` if it is unreadable."""
    record = read_record(file.path)
    if record and isinstance(record.get("job"), dict):
        return record
    if file.path.is_dir():
        return None
    try:
        read_comment(file.path)
    except av.FFmpegError:
        return None
    return {}


def words_of(value: Any, key: str = "") -> list[str]:
    """A setting's values as text. A switch that is on gives its key, and a path gives its file's name."""
    match value:
        case None | False:
            return []
        case True:
            return [key]
        case str():
            return [value if key in PROMPTS else file_name(value)]
        case dict():
            return [word for key, item in value.items() if item is not None for word in words_of(item, key)]
        case list():
            return [word for item in value for word in words_of(item, key)]
    return [str(value).removesuffix(".0")]


def folded(text: str) -> str:
    """Text in one letter case and one Unicode form."""
    return unicodedata.normalize("NFKC", text).casefold()


def file_name(path: str) -> str:
    """The last part of a path from any system."""
    return path.rpartition("/")[2].rpartition("\\")[2]


def dicts_in(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
