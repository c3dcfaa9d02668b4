"""The user's model folders as one library: which files can serve a model, and which checkpoint a name means."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path

from models.family import Contents, Spec
from reelwright.catalogue.index import Entry, Index
from reelwright.catalogue.local_files import TOKENIZER_FILE, Scan, loose_files, scan
from reelwright.catalogue.published_names import plain_name, without_suffix
from reelwright.catalogue.weight_sources import WeightSource
from shared.errors import UserError
from shared.folders import default_downloads
from shared.memo import remembered
from shared.weights.containers import UnreadableFile
from shared.weights.storage import FINEST_FIRST

# The subfolders of a Diffusers or original repo. Only the repo's own folder says which model they belong to.
_REPO_SUBFOLDERS = {
    "transformer", "transformer_2", "high_noise_model", "low_noise_model", "text_encoder", "vae", "image_encoder",
}  # fmt: skip


@dataclass(frozen=True)
class Copy:
    """A file or folder whose header fits a part of a model."""

    entry: Entry
    contents: Contents

    @property
    def path(self) -> Path:
        """What to load. For a tokenizer.json, that is its folder."""
        path = self.entry.path
        return path.parent if path.name == TOKENIZER_FILE else path


class Library:
    """One search of the folders. It does not see later changes, so `open_library` makes a new one each time."""

    def __init__(self, folders: tuple[str, ...], downloads: Path) -> None:
        self._folders = folders
        self._downloads = downloads
        self._index = Index()
        self._named: dict[WeightSource, list[Path]] = {}

    @property
    def problems(self) -> list[str]:
        """A sentence for each place that could not be searched."""
        return self._scanned.problems

    @property
    def loras(self) -> dict[str, Path]:
        """The files in LoRA folders, by the name that a job may give."""
        return self._scanned.loras

    @property
    def entries(self) -> list[Entry]:
        """Every file, usable or not."""
        return self._index.entries(list(self.names))

    @cached_property
    def names(self) -> dict[Path, str]:
        """The path of each file, and the name that tells a base model from a finetune. Links to one file count once."""
        by_target: dict[tuple[str, str], Path] = {}
        for path in (*self._scanned.weights, *loose_files([self._downloads, default_downloads()])):
            by_target.setdefault((os.path.realpath(path), path.name), path)
        return {path: _telling_name(path) for path in by_target.values()}

    def named_as(self, source: WeightSource) -> list[Path]:
        """The paths whose names say that they are copies of the source."""
        if source not in self._named:  # most sources belong to several models
            names = self.names if source.words or source.pattern else {}
            self._named[source] = [path for path, name in names.items() if source.is_named(name)]
        return self._named[source]

    def copies(self, spec: Spec, part: str, paths: Sequence[Path]) -> list[Copy]:
        """Those of the paths that fit the model as that part, the best first."""
        kind = "transformer" if part.startswith("transformer") else part
        variant = spec.variant(part)
        copies = [
            Copy(entry, contents)
            for entry in self._index.entries(paths)
            for contents in entry.contents
            if (contents.part, contents.variant) == (kind, variant)
        ]
        return sorted(copies, key=_rank)

    def require_readable(self, paths: Sequence[Path]) -> None:
        """Raises `UnreadableFile` if the system refuses to read one of the paths."""
        for entry in self._index.entries(paths):
            if not entry.is_readable:
                raise UnreadableFile(entry.problem)

    @cached_property
    def outside_lora_folders(self) -> list[Path]:
        """The paths that may be a model's part. LoRA folders hold thousands of files, whose headers a job can skip."""
        loras = set(self.loras.values())
        return [path for path in self.names if path not in loras]

    def find_checkpoint(self, name: str) -> Path | None:
        """The transformer's file, or the model's folder, whose path ends in the name. The suffix may be left out."""
        ending = "/" + name.replace("\\", "/").strip("/").lower()
        named = [path for path in self.names if _ends_in(model_path(path), ending)]
        entries = self._index.entries(named)
        # A file that is damaged is still the one that was meant, and whoever opens it says what is wrong.
        meant = _checkpoints(entries) or [model_path(entry.path) for entry in entries if not entry.contents]
        matches = list(dict.fromkeys(meant))
        if len(matches) > 1:
            raise UserError(f'model "{name}" could be "{matches[0]}" or "{matches[1]}". Give more of its path.')
        return matches[0] if matches else None

    def checkpoints(self) -> list[Path]:
        """The files and folders that a job can name as its model."""
        return list(dict.fromkeys(_checkpoints(self._index.entries(self.outside_lora_folders))))

    def suggest_checkpoint(self, name: str) -> str | None:
        """A sentence that suggests the checkpoint whose name is closest, if one is close."""
        by_name = {plain_name(model_path(path).name): path for path in self.outside_lora_folders}
        close = get_close_matches(plain_name(name[:200]), by_name, cutoff=0.8)
        checkpoints = _checkpoints(self._index.entries([by_name[name] for name in close]))
        return f'Did you mean "{checkpoints[0].name}"?' if checkpoints else None

    @cached_property
    def _scanned(self) -> Scan:
        return scan(self._folders)


@remembered
def open_library(folders: tuple[str, ...], downloads: Path) -> Library:
    """The library of these model folders, and of the single files in the download folder."""
    return Library(folders, downloads)


def model_path(path: Path) -> Path:
    """What a job gives as its model to use this checkpoint: a file itself, or the repo of a subfolder."""
    return path.parent if path.name in _REPO_SUBFOLDERS else path


def _checkpoints(entries: Iterable[Entry]) -> list[Path]:
    return [model_path(entry.path) for entry in entries if entry.contents and entry.contents[0].part == "transformer"]


def _ends_in(path: Path, ending: str) -> bool:
    text = path.as_posix().lower()
    return text.endswith(ending) or without_suffix(text).endswith(ending)


def _telling_name(path: Path) -> str:
    """A file's name, or for a repo's subfolder, the repo's name and the part's."""
    if path.name not in _REPO_SUBFOLDERS:
        return path.name
    experts = {"transformer": "high", "transformer_2": "low"} if (path.parent / "transformer_2").is_dir() else {}
    return f"{path.parent.name} {experts.get(path.name, path.name)}"


def _rank(copy: Copy) -> tuple[int, bool, int]:
    """A sort key. Within one format the largest file is the most accurate, as a GGUF or a scaled fp8 file shows."""
    storage = copy.contents.storage
    # Only the VAE runs in fp32, so any other part at 32 bits is just slower to read. e5m2 is coarser than e4m3.
    is_second_best = storage.type == "F8_E5M2" or (storage.type == "F32" and copy.contents.part != "vae")
    return FINEST_FIRST.index(storage.format), is_second_best, -copy.entry.bytes
