"""Work in progress on a clip, and its removal, whether its process ends well or is killed.

Each draft has a hidden folder of its own in `unsaved/`. Whatever is not hidden there is a finished video that could not
be delivered, and is never deleted.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from shared.files import remove
from shared.folders import data_folder
from shared.owned_folders import abandoned_folders, owned_folder

_COPY_NOTE = "copy-in"  # holds the folder that the draft is being copied to
_CLAIM_NOTE = "claimed"  # holds the path of the empty file that reserves its name


@dataclass(frozen=True)
class Draft:
    """A folder to write a clip in. It also notes what is made outside it, so that this too is found after a kill."""

    folder: Path

    @property
    def clip(self) -> Path:
        """Where to write the clip: a file, or a folder of frames."""
        return self.folder / "clip"

    def hidden_folder_in(self, destination: Path) -> Path:
        """Makes a folder in `destination`, which is deleted with the draft."""
        self._note(_COPY_NOTE, destination)
        hidden = destination / self._hidden_name
        hidden.mkdir(parents=True)
        return hidden

    def claim(self, path: Path) -> None:
        """Makes an empty file, or raises `FileExistsError`. If it is still empty, it is deleted with the draft."""
        if os.path.lexists(path):
            raise FileExistsError(path)
        self._note(_CLAIM_NOTE, path)
        path.touch(exist_ok=False)

    def remove_outside(self) -> None:
        """Deletes what the draft has left in other folders."""
        with suppress(OSError, ValueError):
            claimed = self._noted(_CLAIM_NOTE)
            if claimed.is_file() and claimed.stat().st_size == 0:
                claimed.unlink()
        with suppress(OSError, ValueError):
            remove(self._noted(_COPY_NOTE) / self._hidden_name)

    @property
    def _hidden_name(self) -> str:
        return f"{self.folder.stem}.partial"

    def _note(self, note: str, path: Path) -> None:
        (self.folder / note).write_bytes(os.fsencode(path.absolute()))

    def _noted(self, note: str) -> Path:
        return Path(os.fsdecode((self.folder / note).read_bytes()))


def unsaved_folder() -> Path:
    return data_folder() / "unsaved"


@contextmanager
def new_draft() -> Iterator[Draft]:
    """Yields a draft that no other process will touch, and deletes it at the end."""
    draft = None
    try:
        with owned_folder(unsaved_folder()) as folder:
            draft = Draft(folder)
            yield draft
    finally:
        if draft:
            _delete(draft)  # only now, since Windows cannot delete a lock that is held


def clear_abandoned_drafts() -> None:
    """Deletes the drafts of processes that were killed."""
    for folder in abandoned_folders(unsaved_folder()):
        _delete(Draft(folder))


def _delete(draft: Draft) -> None:
    draft.remove_outside()
    remove(draft.folder)
