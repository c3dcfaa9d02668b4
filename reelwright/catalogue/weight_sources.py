"""Chooses among the files that could serve as a model's part: a suitable one on disk, else the smallest download."""

import glob
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Literal, Self

from pydantic import Field, model_validator

from reelwright.catalogue.published_names import says_only
from reelwright.job.schema import Schema, check_hub_file
from shared.weights.hub import HubSource

# For each 8-bit precision, the file formats that suit it, the best first. Every other precision wants "full".
# An fp8 file converts to int8, and is half the download. Plain int8 runs unrotated, so outliers hurt it most.
_PREFERRED_ON_DISK: dict[str | None, list[str]] = {
    "fp8": ["fp8", "full"],
    "int8": ["rotated int8", "full", "fp8", "int8"],
}
_PREFERRED_DOWNLOADS: dict[str | None, list[str]] = {
    "fp8": ["fp8", "full"],
    "int8": ["rotated int8", "int8", "fp8", "full"],
}


class WeightSource(Schema):
    """A file or folder on the hub (`repo` and `path`), on this machine (`path`), or known by `name` or `words`."""

    repo: str | None = None
    path: str | None = Field(default=None, min_length=1, max_length=4096)
    name: str | None = None  # a glob pattern, for the user's model folders
    words: tuple[str, ...] = ()  # what every published name of it says, in whatever format the file is stored
    stored: Literal["full", "fp8", "int8", "rotated int8", "nvfp4", "gguf"] = "full"  # full: 16 bits or more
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
        name = PurePosixPath(self.path or "").name
        is_distinctive = self.repo and is_weights(name) and not name.split(".")[0].endswith("model")
        return self.name or (glob.escape(name) if is_distinctive else None)

    def is_named(self, name: str) -> bool:
        """Whether a file or folder of this name is a copy of the source, as far as a name can tell."""
        if self.words:
            return says_only(name.rpartition(".")[0] if is_weights(name) else name, self.words)
        return fnmatchcase(name.lower(), self.pattern.lower()) if self.pattern else False


@dataclass(frozen=True)
class Chosen:
    """The file or folder that a part will be loaded from."""

    path: Path
    source: HubSource | None = None  # the download that provides it, finished or not; None for the user's own file
    notice: str | None = None


def is_weights(name: str) -> bool:
    """Whether the name is that of a weights file, by its suffix."""
    return name.lower().endswith((".safetensors", ".sft", ".gguf", ".pth"))


def local_sources(parts: Mapping[str, Path]) -> dict[str, tuple[WeightSource, ...]]:
    """Paths on this machine, in the form of a definition's `sources`."""
    return {part: (WeightSource(path=str(path)),) for part, path in parts.items()}


def choose(
    sources: Sequence[WeightSource],
    precision: str | None,
    accepts_quantised: bool,
    owned: Sequence[Path],
    downloads: Path,
    fits: Callable[[Path], bool],
) -> Chosen:
    """Picks the file for one part. `owned` are the files in the user's model folders; `fits` checks a file's header."""

    def stored_as(formats: Sequence[str]) -> list[WeightSource]:
        return [source for stored in formats for source in sources if source.stored == stored]

    suitable = stored_as(_PREFERRED_ON_DISK.get(precision, ["full"]))
    quantised = [source for source in sources if source not in suitable]
    acceptable = suitable + quantised if accepts_quantised else suitable
    for source in acceptable:
        for chosen in _copies_on_disk(source, owned, downloads, fits):
            if source in suitable or source.is_local:
                return chosen
            notice = (
                f'"{chosen.path}" is on disk, so it is used, although it is quantised ({source.stored}). '
                "To download finer weights, use precision bf16 or quality exact."
            )
            return Chosen(chosen.path, chosen.source, notice)

    by_preference = stored_as(_PREFERRED_DOWNLOADS.get(precision, ["full"])) + quantised
    best = next(source for source in by_preference if source.path)
    if on_hub := best.source:
        return Chosen(on_hub.location(downloads), on_hub)
    return Chosen(Path(str(best.path)))


def _copies_on_disk(
    source: WeightSource, owned: Sequence[Path], downloads: Path, fits: Callable[[Path], bool]
) -> Iterator[Chosen]:
    """The source's own path, an earlier download of it, and then the user's files of the same name."""
    if source.is_local and Path(str(source.path)).exists():
        yield Chosen(Path(str(source.path)))
    on_hub = source.source
    if on_hub and on_hub.is_on_disk(downloads):
        yield Chosen(on_hub.location(downloads), on_hub)
    if pattern := source.pattern:
        matches = [file for file in owned if fnmatchcase(file.name.lower(), pattern.lower())]
        # A GGUF comes in several sizes, and the largest is the most accurate.
        for file in sorted(matches, key=lambda file: -file.stat().st_size):
            if fits(file):
                yield Chosen(file)
