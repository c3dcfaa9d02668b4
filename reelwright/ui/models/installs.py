"""Looks for ComfyUI and WanGP where people install them, to offer their models on a first start."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from shared.files import is_dir

_NAME = re.compile(r"comfy|wan2?gp|^wan\.git$", re.IGNORECASE)
_WEIGHTS_FOLDERS = ("models", "ckpts", "ComfyUI/models", "app/models", "app/ckpts")
_USUAL_FOLDERS = ("", "Documents", "Desktop", "Downloads", "AI", "pinokio/api")


def find_installs() -> list[Path]:
    """The folders that have such a program's name and a folder of weights. Only a few folders are listed."""
    found = []
    for place in _places():
        with suppress(OSError):  # most of the places do not exist
            named = sorted(path for path in place.iterdir() if _NAME.search(path.name))
            found += [path for path in named if any(is_dir(path / folder) for folder in _WEIGHTS_FOLDERS)]
    return list(dict.fromkeys(found))


def _places() -> Iterator[Path]:
    """Beside the working folder, in the home folder, and on Windows on each fixed disk."""
    yield Path.cwd().parent
    roots = [Path(os.path.expanduser("~"))]  # noqa: PTH111 (pathlib raises if there is no home)
    if psutil.WINDOWS:
        roots += [Path(disk.mountpoint) for disk in psutil.disk_partitions() if "fixed" in disk.opts]
    for root in roots:
        yield from (root / name for name in _USUAL_FOLDERS)
