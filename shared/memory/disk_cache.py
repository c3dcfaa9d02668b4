"""Tensors that are slow to make and safe to lose, as files under a size cap."""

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
    """`version` is part of every key, so entries in an older format are never read and age out.

    With `mapped`, entries are read-only views of their files. Otherwise they are copies, which may be written to,
    and which leave Windows free to replace the file.
    """

    def __init__(self, folder: Path, version: int, cap: int, mapped: bool = False) -> None:
        self._folder, self._version, self._cap, self._mapped = folder, version, cap, mapped

    def get(self, key: object) -> dict[str, Tensor] | None:
        """None for an entry that cannot be had, for whatever reason: it can be made again."""
        try:
            tensors = self._read(key)
            self._path(key).touch()
        except (OSError, UserError):
            return None
        return tensors

    def put(self, key: object, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Returns the tensors as read from the file."""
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
        with suppress(OSError):  # Windows keeps a mapped file; it ages out
            self._path(key).unlink()

    def _read(self, key: object) -> dict[str, Tensor]:
        tensors = map_as_stored(self._path(key))
        return tensors if self._mapped else {name: tensor.clone() for name, tensor in tensors.items()}

    def _path(self, key: object) -> Path:
        return self._folder / f"{hashlib.sha256(repr((self._version, key)).encode()).hexdigest()[:32]}.safetensors"

    def _make_room(self, size: int) -> None:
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
