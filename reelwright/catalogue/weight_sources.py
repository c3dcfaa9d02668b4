"""Which of the files that could serve as a model's part is used: one on disk if it will do, else the least download."""

import glob
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Literal, Self

from pydantic import Field, model_validator

from reelwright.job.schema import Schema, check_hub_file
from shared.folders import data_folder
from shared.weights.hub import HubSource

# The kinds of file that serve an 8-bit precision, the best first. fp8 converts to int8, and is half the download.
# Plain int8 runs unrotated, which makes it the least accurate on inputs with outliers.
_ON_DISK: dict[str | None, list[str]] = {"fp8": ["fp8", "full"], "int8": ["rotated int8", "full", "fp8", "int8"]}
_DOWNLOADED: dict[str | None, list[str]] = {"fp8": ["fp8", "full"], "int8": ["rotated int8", "int8", "fp8", "full"]}


class WeightSource(Schema):
    """A file or folder on the hub (`repo` and `path`), on this machine (`path`), or known only by `name`."""

    repo: str | None = None
    path: str | None = Field(default=None, min_length=1, max_length=4096)
    name: str | None = None  # a glob pattern, for the user's model folders
    stored: Literal["full", "fp8", "int8", "rotated int8", "nvfp4", "gguf"] = "full"  # full: 16 bits or more
    bytes: int = Field(default=0, ge=0)  # approximate, so that a download's size can be stated offline
    revision: str | None = None
    files: tuple[str, ...] = ()  # glob patterns, for a folder in which only some are needed

    @model_validator(mode="after")
    def _check(self) -> Self:
        if bool(self.path) == bool(self.name) or (self.repo and not self.path):
            raise ValueError('Give "path" for a local file, "repo" and "path" for one on the hub, or "name" alone.')
        if self.repo:
            check_hub_file(self.repo, str(self.path), self.bytes)
        return self

    @property
    def is_local(self) -> bool:
        return bool(self.path) and not self.repo

    @property
    def source(self) -> HubSource | None:
        if not self.repo or not self.path:
            return None
        whole = glob.escape(self.path) + ("" if is_weights(self.path) else "/*")
        return HubSource(self.repo, self.path, self.files or (whole,), self.bytes, self.revision)

    @property
    def pattern(self) -> str | None:
        """What a copy elsewhere would be called. Not for names that every repo uses."""
        name = PurePosixPath(self.path or "").name
        is_telling = self.repo and is_weights(name) and not name.split(".")[0].endswith("model")
        return self.name or (glob.escape(name) if is_telling else None)


@dataclass(frozen=True)
class Chosen:
    path: Path
    source: HubSource | None = None  # if it comes, or came, from the hub
    notice: str | None = None


def models_folder() -> Path:
    return data_folder() / "models"


def is_weights(name: str) -> bool:
    return name.lower().endswith((".safetensors", ".sft", ".gguf", ".pth"))


def choose(
    candidates: Sequence[WeightSource],
    precision: str | None,
    takes_coarser: bool,
    owned: Sequence[Path],
    fits: Callable[[Path], bool],
) -> Chosen:
    """`owned` are the files in the user's model folders, and `fits` checks one's header."""

    def stored_as(kinds: Sequence[str]) -> list[WeightSource]:
        return [one for kind in kinds for one in candidates if one.stored == kind]

    serving = stored_as(_ON_DISK.get(precision, ["full"]))
    coarser = [one for one in candidates if one not in serving]
    for candidate in (*serving, *coarser) if takes_coarser else serving:
        for chosen in _on_disk(candidate, owned, fits):
            if candidate in serving or candidate.is_local:
                return chosen
            notice = (
                f'"{chosen.path}" is on disk, so it is used, although it is quantised ({candidate.stored}). '
                "To download finer weights, use precision bf16 or quality exact."
            )
            return Chosen(chosen.path, chosen.source, notice)
    best = next(one for one in (*stored_as(_DOWNLOADED.get(precision, ["full"])), *coarser) if one.path)
    source = best.source
    return Chosen(source.location(models_folder()) if source else Path(str(best.path)), source)


def _on_disk(candidate: WeightSource, owned: Sequence[Path], fits: Callable[[Path], bool]) -> Iterator[Chosen]:
    if candidate.is_local and Path(str(candidate.path)).exists():
        yield Chosen(Path(str(candidate.path)))
    if (source := candidate.source) and source.is_on_disk(models_folder()):
        yield Chosen(source.location(models_folder()), source)
    if pattern := candidate.pattern:
        named = [file for file in owned if fnmatchcase(file.name.lower(), pattern.lower())]
        # Of a GGUF's several sizes, the largest is the finest.
        yield from map(Chosen, filter(fits, sorted(named, key=lambda file: -file.stat().st_size)))
