"""Tensors that are slow to make and safe to lose, as memory-mapped files under a size cap."""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from shared.errors import UserError
from shared.media.atomic import atomic


class DiskCache:
    """`version` is part of every key, so entries in an older format are never read and age out."""

    def __init__(self, folder: Path, version: int, cap: int) -> None:
        self._folder, self._version, self._cap = folder, version, cap

    def get(self, key: object) -> dict[str, Tensor] | None:
        try:
            tensors = load_file(self._path(key))
            self._path(key).touch()
        except (OSError, SafetensorError):
            return None
        return tensors

    def put(self, key: object, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Returns the tensors as mapped from the file."""
        try:
            self._make_room(sum(tensor.nbytes for tensor in tensors.values()))
            with atomic(self._path(key)) as partial:
                save_file({name: t.to("cpu", copy=True).contiguous() for name, t in tensors.items()}, partial)
            return load_file(self._path(key))
        except (OSError, SafetensorError) as error:
            raise UserError(
                f'The cache "{self._folder}" cannot be written: {error}. Free disk space, or set REELWRIGHT_HOME.'
            ) from error

    def discard(self, key: object) -> None:
        with suppress(OSError):  # Windows keeps a mapped file; it ages out
            self._path(key).unlink()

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
