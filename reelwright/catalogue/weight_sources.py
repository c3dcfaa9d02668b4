"""Where a part of a model can come from, as a definition states it."""

import glob
from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import Literal, Self

from pydantic import Field, model_validator

from reelwright.catalogue.published_names import is_weights, says_only
from reelwright.job.lora import Lora
from reelwright.job.schema import Schema, check_hub_file
from shared.weights.hub import HubSource


class WeightSource(Schema):
    """A file or folder on the hub (`repo` and `path`), on this machine (`path`), or known by `name` or `words`."""

    repo: str | None = None
    path: str | None = Field(default=None, min_length=1, max_length=4096)
    name: str | None = None  # a glob pattern, for the user's model folders
    words: tuple[str, ...] = ()  # what every published name of it says, in whatever format the file is stored
    # "full" is 16 bits or more. "gguf q8" is GGUF's Q8_0, which serves as an 8-bit download.
    stored: Literal["full", "fp8", "int8", "rotated int8", "nvfp4", "gguf", "gguf q8"] = "full"
    bytes: int = Field(default=0, ge=0)  # approximate, so that a download's size can be stated offline
    revision: str | None = None
    files: tuple[str, ...] = ()  # glob patterns, for a folder in which only some are needed

    @model_validator(mode="after")
    def _check(self) -> Self:
        if sum(map(bool, (self.path, self.name, self.words))) != 1 or (self.repo and not self.path):
            raise ValueError(
                'Give "path" for a local file, "repo" and "path" for one on the hub, or "name" or "words" alone.'
            )
        if self.repo:
            check_hub_file(self.repo, str(self.path), self.bytes)
        return self

    @property
    def is_local(self) -> bool:
        return bool(self.path) and not self.repo

    @property
    def source(self) -> HubSource | None:
        """What to download, or None if it is not on the hub."""
        if not self.repo or not self.path:
            return None
        whole = glob.escape(self.path) + ("" if is_weights(self.path) else "/*")
        return HubSource(self.repo, self.path, self.files or (whole,), self.bytes, self.revision)

    @property
    def pattern(self) -> str | None:
        """A glob pattern for a copy in the user's folders. None for a generic name like model.safetensors."""
        return _distinctive_name(self.path) if self.repo and self.path else self.name

    def is_named(self, name: str) -> bool:
        """Whether a file or folder of this name is a copy of the source, as far as a name can tell."""
        if self.words:
            return says_only(name, self.words)
        pattern = self.pattern
        return fnmatchcase(name.lower(), pattern.lower()) if pattern else False


def hub_source_of(lora: Lora) -> HubSource | None:
    """The download that provides a LoRA, or None if it is the user's own file."""
    return WeightSource(repo=lora.repo, path=lora.path, bytes=lora.bytes).source if lora.repo else None


def local_sources(parts: Mapping[str, Path]) -> dict[str, tuple[WeightSource, ...]]:
    """Paths on this machine, in the form of a definition's `sources`."""
    return {part: (WeightSource(path=str(path)),) for part, path in parts.items()}


@lru_cache  # it is compared with each of the user's files
def _distinctive_name(hub_path: str) -> str | None:
    name = PurePosixPath(hub_path).name
    return glob.escape(name) if is_weights(name) and not name.split(".")[0].endswith("model") else None
