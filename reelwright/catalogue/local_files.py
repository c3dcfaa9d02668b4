"""The weights that users already own: in their ComfyUI or WanGP installs, or in folders of their own."""

import os
from collections.abc import Iterator
from pathlib import Path

from reelwright.catalogue.weight_sources import is_weights
from reelwright.job.settings import Settings
from shared.folders import data_folder, user_path
from shared.memo import remembered

MAX_DEPTH = 6
_SKIPPED_FOLDERS = {
    "venv", "env", "site-packages", "python_embeded", "custom_nodes", "node_modules", "output", "outputs",
}  # fmt: skip


def loras_folder() -> Path:
    return data_folder() / "loras"


@remembered
def owned_weights(folders: tuple[str, ...], downloads: Path) -> list[Path]:
    """The weights files in the user's model folders, and then in our own."""
    roots = [*map(user_path, folders), downloads]
    return [file for root in roots for file in _weights_under(root)]


@remembered
def list_loras(settings: Settings) -> dict[str, Path]:
    """The LoRA files on disk, by the name that a job may give: their path within a LoRA folder."""
    found: dict[str, Path] = {}
    for root in (loras_folder(), *map(user_path, settings.model_folders)):
        for file in _weights_under(root):
            parts = (root.name, *file.relative_to(root).parts)
            lora_folders = [index for index, part in enumerate(parts[:-1]) if part.lower().startswith("lora")]
            if lora_folders and file.suffix.lower() in (".safetensors", ".sft"):
                name = "/".join(parts[lora_folders[0] + 1 :])
                if found.setdefault(name, file) != file:  # the name is taken, so list it by its full path
                    found[str(file)] = file
    return found


def _weights_under(root: Path) -> Iterator[Path]:
    """The weights files in a folder and its subfolders, in a fixed order. Hidden ones are skipped."""
    # Users link large folders in from other disks, so links are followed. The depth limit ends any loop.
    for folder, subfolders, names in os.walk(root, followlinks=True):
        if len(Path(folder).relative_to(root).parts) >= MAX_DEPTH:
            subfolders.clear()
        subfolders[:] = sorted(name for name in subfolders if not name.startswith(".") and name not in _SKIPPED_FOLDERS)
        for name in sorted(names):
            if is_weights(name) and not name.startswith(".") and Path(folder, name).is_file():
                yield Path(folder, name)
