"""Which videos were kept or rejected. It is one JSON file inside the output folder; the videos are never changed."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from filelock import FileLock
from pydantic import BaseModel, Field

from reelwright.job.documents import without_version
from reelwright.ui.gallery.clip import Clip
from reelwright.ui.gallery.folder import OWN_FOLDER
from shared.errors import UserError
from shared.files import atomic

VERSION = 1
FILE = Path(OWN_FOLDER, "verdicts.json")

Verdict = Literal["unsorted", "kept", "rejected"]


class Verdicts(BaseModel):
    """The verdicts of one output folder."""

    videos: dict[str, dict[str, Verdict]] = Field(default_factory=dict)  # by file name, then by fingerprint

    def of(self, clip: Clip) -> Verdict:
        namesakes = self.videos.get(clip.name)
        return namesakes.get(clip.fingerprint, "unsorted") if namesakes else "unsorted"

    def set(self, clip: Clip, verdict: Verdict) -> None:
        namesakes = self.videos.setdefault(clip.name, {})
        namesakes[clip.fingerprint] = verdict
        if verdict == "unsorted":
            del namesakes[clip.fingerprint]
        if not namesakes:
            del self.videos[clip.name]


def read_verdicts(folder: Path) -> Verdicts:
    """The verdicts in an output folder. Raises `UserError` for a file that cannot be read, so it is never replaced."""
    try:
        stored = without_version(json.loads((folder / FILE).read_bytes()), VERSION)
        return Verdicts(videos=stored["videos"])
    except (FileNotFoundError, NotADirectoryError):
        return Verdicts()
    except UserError as error:
        cause = str(error)
    except OSError as error:
        cause = f"{error.strerror}."
    except (ValueError, KeyError, RecursionError):
        cause = "It is damaged. Move it away to sort afresh."
    raise UserError(f'"{FILE.as_posix()}" in the output folder, which says what was kept, cannot be read. {cause}')


def give_verdicts(folder: Path, changes: Iterable[tuple[Clip, Verdict]]) -> dict[str, Verdict]:
    """Saves verdicts, and returns those that they replace, by the id of the clip."""
    path = folder / FILE
    before = {}
    try:
        path.parent.mkdir(exist_ok=True)
        with FileLock(path.with_suffix(".lock")):  # a second app may sort the same folder
            verdicts = read_verdicts(folder)
            for clip, verdict in changes:
                before[clip.id] = verdicts.of(clip)
                verdicts.set(clip, verdict)
            with atomic(path) as partial:
                partial.write_text(json.dumps({"version": VERSION, "videos": verdicts.videos}), "utf-8")
    except OSError as error:
        raise UserError(f"The output folder cannot be written to ({error.strerror}), so nothing is marked.") from error
    return before
