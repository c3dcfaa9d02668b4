"""Finds the clips of an output folder. The folder is the truth: only what was read from each file is remembered."""

import threading
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from reelwright.ui.gallery.cache import ClipCache
from reelwright.ui.gallery.clip import Clip, record_of
from reelwright.ui.gallery.folder import File, scan
from reelwright.ui.gallery.thumbnail import make_thumbnail
from shared.files import is_dir

READING_SECONDS = 0.25  # that one listing may spend on new files. The next listing reads on


class Listing(NamedTuple):
    """An output folder's clips, newest first."""

    clips: list[Clip]
    unread: int  # the number of older files that are not known yet


class ClipIndex:
    """The clips of one output folder. Any thread may use it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._cache = ClipCache()
        self._lock = threading.Lock()
        self._known: dict[str, Clip | None] = {}  # None for a file that is no video
        self._stored: dict[str, dict[str, Any]] | None = None  # the records in the cache, once it has been read

    def listing(self) -> Listing:
        """Lists the folder and its trash. Raises `OSError` if it cannot, unless it has just not been made yet."""
        with self._lock:
            if self._stored is None:
                self._stored = dict(self._cache.records(self.folder))
            stored = self._stored
            try:
                files = scan(self.folder)
            except FileNotFoundError:
                if stored or not is_dir(self.folder.parent):
                    raise
                files = {}

            unread = 0
            deadline = time.monotonic() + READING_SECONDS
            for id, file in files.items():
                if id in self._known:
                    continue
                if id in stored:
                    self._known[id] = Clip(id, file, stored[id])
                elif time.monotonic() < deadline:
                    self._read(id, file)
                else:
                    unread += 1
            self._known = {id: self._known[id] for id in files if id in self._known}
            clips = [clip for clip in self._known.values() if clip]

            self._stored = {clip.id: clip.record for clip in clips}
            self._cache.add(self.folder, {id: record for id, record in self._stored.items() if id not in stored})
            self._cache.forget(stored.keys() - self._stored.keys())
            return Listing(clips, unread)

    def find(self, ids: Collection[str]) -> list[Clip]:
        """The clips with these ids that are still there, unchanged."""
        known = self._known
        if not all(id in known for id in ids):
            with self._lock, suppress(OSError):
                files = scan(self.folder)
                for id in (files.keys() & set(ids)) - self._known.keys():
                    self._read(id, files[id])
                known = self._known
        clips = (known.get(id) for id in dict.fromkeys(ids))
        return [clip for clip in clips if clip and clip.file.is_unchanged()]

    def thumbnail(self, clip: Clip) -> bytes:
        if not (jpeg := self._cache.thumbnail(clip.id)):
            jpeg = make_thumbnail(clip.file.path)
            self._cache.add_thumbnail(clip.id, jpeg)
        return jpeg

    def _read(self, id: str, file: File) -> None:
        with suppress(OSError):  # another program may hold it for now, so it is tried again
            record = record_of(file)
            self._known[id] = None if record is None else Clip(id, file, record)
