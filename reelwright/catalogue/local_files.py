"""The weights that users already own: in their ComfyUI or WanGP installs, or in folders of their own."""

import os
from collections.abc import Iterator
from pathlib import Path

from reelwright.catalogue.weight_sources import is_weights, models_folder
from reelwright.job.settings import Settings
from shared.folders import data_folder, user_path
from shared.memo import remembered

MAX_DEPTH = 6
_NOT_WEIGHTS = {"venv", "env", "site-packages", "python_embeded", "custom_nodes", "node_modules", "output", "outputs"}


def loras_folder() -> Path:
    return data_folder() / "loras"


@remembered
def owned_weights(folders: tuple[str, ...]) -> list[Path]:
    return [file for root in (*map(user_path, folders), models_folder()) for file in _weights_under(root)]


@remembered
def list_loras(settings: Settings) -> dict[str, Path]:
    """The LoRA files on disk, by the name that a job may give: their path within a LoRA folder."""
    found: dict[str, Path] = {}
    for root in (loras_folder(), *map(user_path, settings.model_folders)):
        for file in _weights_under(root):
            parts = (root.name, *file.relative_to(root).parts)
            starts = [index for index, part in enumerate(parts[:-1]) if part.lower().startswith("lora")]
            if starts and file.suffix.lower() in (".safetensors", ".sft"):
                name = "/".join(parts[starts[0] + 1 :])
                if found.setdefault(name, file) != file:
                    found[str(file)] = file
    return found


def _weights_under(root: Path) -> Iterator[Path]:
    # Users link their large folders in from other disks. The depth limit ends any loop.
    for folder, folders, names in os.walk(root, followlinks=True):
        is_deep = len(Path(folder).relative_to(root).parts) >= MAX_DEPTH
        folders[:] = [] if is_deep else sorted(one for one in folders if one[0] != "." and one not in _NOT_WEIGHTS)
        files = (Path(folder, name) for name in sorted(names) if is_weights(name) and name[0] != ".")
        yield from filter(Path.is_file, files)
