"""A cache on disk for tensors that are slow to make and safe to lose."""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from shared.errors import UserError
from shared.files import atomic
from shared.weights.mapping import map_as_stored


class DiskCache:
    """A folder of safetensors files, one for each key. Past `cap` bytes, the least recently used are deleted.

    `version` is part of every key, so entries in an older format are never read and age out.

    With `mapped`, entries are read-only views of their files. Otherwise they are copies, which may be written to,
    and which leave Windows free to replace the file.
    """

    def __init__(self, folder: Path, version: int, cap: int, mapped: bool = False) -> None:
        self._folder = folder
        self._version = version
        self._cap = cap
        self._mapped = mapped

    def get(self, key: object) -> dict[str, Tensor] | None:
        """The entry's tensors, or None if it is missing or unreadable: the caller can make them again."""
        try:
            tensors = self._read(key)
            self._path(key).touch()  # marks it as recently used
        except (OSError, UserError):
            return None
        return tensors

    def put(self, key: object, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Stores an entry, and returns its tensors as read back from the file."""
        try:
            self._make_room(sum(tensor.nbytes for tensor in tensors.values()))
            with atomic(self._path(key)) as partial:
                save_file({name: t.to("cpu", copy=True).contiguous() for name, t in tensors.items()}, partial)
        except (OSError, SafetensorError) as error:
            raise UserError(
                f'The cache "{self._folder}" cannot be written: {error}. Free disk space, or set REELWRIGHT_HOME.'
            ) from error
        return self._read(key)

    def discard(self, key: object) -> None:
        with suppress(OSError):  # Windows cannot delete a mapped file, which then ages out
            self._path(key).unlink()

    def _read(self, key: object) -> dict[str, Tensor]:
        tensors = map_as_stored(self._path(key))
        return tensors if self._mapped else {name: tensor.clone() for name, tensor in tensors.items()}

    def _path(self, key: object) -> Path:
        digest = hashlib.sha256(repr((self._version, key)).encode()).hexdigest()
        return self._folder / f"{digest[:32]}.safetensors"

    def _make_room(self, size: int) -> None:
        """Deletes the least recently used files until `size` more bytes fit."""
        self._folder.mkdir(parents=True, exist_ok=True)
        stats = {}
        for file in self._folder.iterdir():
            with suppress(FileNotFoundError):  # another process has just renamed or removed it
                stats[file] = file.stat()
        excess = sum(stat.st_size for stat in stats.values()) + size - self._cap
        for file, stat in sorted(stats.items(), key=lambda pair: pair[1].st_mtime_ns):
            if excess <= 0:
                break
            with suppress(OSError):
                file.unlink()
                excess -= stat.st_size
