"""Finds the weights that users already own: in their ComfyUI or WanGP installs, or in folders of their own.

Only folders are read here. `index.py` reads the files.
"""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from reelwright.catalogue.comfy_paths import FILE_NAMES, read_extra_paths
from reelwright.catalogue.published_names import is_weights
from reelwright.job.settings import Settings
from shared.files import is_file
from shared.folders import data_folder, user_path
from shared.memo import remembered

MAX_DEPTH = 6
TOKENIZER_FILE = "tokenizer.json"
_SKIPPED_FOLDERS = {
    "venv", "env", "site-packages", "python_embeded", "custom_nodes", "node_modules", "output", "outputs",
}  # fmt: skip
# From ComfyUI's add-ons: Kijai's WanVideoWrapper brings the tokenizer.
_ADD_ON_TOKENIZERS = f"custom_nodes/*/configs/T5_tokenizer/{TOKENIZER_FILE}"
_ADD_ON_RIFE = "custom_nodes/*/ckpts/rife/*.pth"  # ComfyUI-Frame-Interpolation keeps its weights to itself
_PICKLES = (".pkl", ".pt")  # no video model's part has these suffixes, but RIFE's flownet.pkl and upscalers do
# The weights of a Diffusers or original repo. With a config.json, their folder is one checkpoint.
_REPO_WEIGHTS = re.compile(r"(diffusion_pytorch_model|model)(\.\w+)?(-\d+-of-\d+)?\.safetensors")


@dataclass
class Scan:
    """What lies in some folders, in a fixed order."""

    weights: list[Path] = field(default_factory=list)  # files, tokenizers' files, and folders that are one checkpoint
    loras: dict[str, Path] = field(default_factory=dict)  # those in LoRA folders, by the name that a job may give
    problems: list[str] = field(default_factory=list)  # a sentence for each place that could not be searched
    finishing: list[Path] = field(default_factory=list)  # further files, which only RIFE or an upscaler can be


@dataclass
class _Walk:
    """What lies in one folder and its subfolders."""

    weights: list[Path] = field(default_factory=list)
    finishing: list[Path] = field(default_factory=list)
    comfy_files: list[Path] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def loras_folder() -> Path:
    return data_folder() / "loras"


def list_loras(settings: Settings) -> dict[str, Path]:
    """The LoRA files on disk, by the name that a job may give: their path within a LoRA folder."""
    return scan(settings.model_folders).loras


@remembered
def scan(folders: tuple[str, ...]) -> Scan:
    """Searches our LoRA folder, the user's model folders, and those that a ComfyUI install in them names."""
    found = Scan()
    for root in (loras_folder(), *map(user_path, folders)):
        for file in _add(found, root).comfy_files:
            extra = read_extra_paths(file)
            found.problems += extra.problems
            for folder in extra.models:
                _add(found, folder)
            for folder in extra.loras:
                _add(found, folder, holds_loras=True)
    return Scan(list(dict.fromkeys(found.weights)), found.loras, list(dict.fromkeys(found.problems)), found.finishing)


def loose_files(downloads: Sequence[Path]) -> list[Path]:
    """The single weights files in download folders. Only its receipt can tell whether a downloaded folder is whole."""
    return [path for root in dict.fromkeys(downloads) for path in _walk(root).weights if is_weights(path.name)]


def _add(found: Scan, root: Path, holds_loras: bool = False) -> _Walk:
    """Adds what lies under `root`. It is a LoRA folder if `holds_loras`, and so is any whose name starts with lora."""
    walk = _walk(root)
    found.weights += walk.weights
    found.finishing += walk.finishing
    found.problems += walk.problems
    for file in walk.weights:
        parts = (root.name, *file.parts[len(root.parts) :])
        named = [index for index, part in enumerate(parts[:-1]) if part.lower().startswith("lora")]
        if (holds_loras or named) and file.suffix.lower() in (".safetensors", ".sft"):
            name = "/".join(parts[1 if holds_loras else named[0] + 1 :])
            if found.loras.setdefault(name, file) != file:  # the name is taken, so list it by its full path
                found.loras[str(file)] = file
    return walk


@remembered
def _walk(root: Path) -> _Walk:
    """Hidden files and folders are skipped, and so are those of programs."""
    walk = _Walk()

    def report(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError | NotADirectoryError):
            walk.problems.append(f'The system could not search "{error.filename}": {error.strerror}.')

    # Users link large folders in from other disks, so links are followed. The depth limit ends any loop.
    for name, subfolders, names in os.walk(root, onerror=report, followlinks=True):
        folder = Path(name)
        if "custom_nodes" in subfolders:
            walk.weights += sorted(folder.glob(_ADD_ON_TOKENIZERS))
            walk.finishing += sorted(folder.glob(_ADD_ON_RIFE))
        if len(folder.parts) - len(root.parts) >= MAX_DEPTH:
            subfolders.clear()
        subfolders[:] = sorted(name for name in subfolders if not name.startswith(".") and name not in _SKIPPED_FOLDERS)
        walk.comfy_files += [folder / name for name in FILE_NAMES if name in names]
        walk.weights += _weights_in(folder, names)
        pickles = sorted(folder / name for name in names if name.lower().endswith(_PICKLES) and name[0] != ".")
        walk.finishing += filter(is_file, pickles)
    return walk


def _weights_in(folder: Path, names: list[str]) -> list[Path]:
    wanted = sorted(name for name in names if (is_weights(name) or name == TOKENIZER_FILE) and not name.startswith("."))
    is_checkpoint = "config.json" in names and any(map(_REPO_WEIGHTS.fullmatch, wanted))
    if is_checkpoint:
        wanted = [name for name in wanted if not _REPO_WEIGHTS.fullmatch(name)]
    files = [folder / name for name in wanted if is_file(folder / name)]
    return [folder, *files] if is_checkpoint else files
