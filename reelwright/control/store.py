"""Keeps prepared inputs on disk, so that a preview, the job and every further seed extract a video once.

An entry is a folder of numbered PNG frames, which the renderer reads like any other video. Its files are never touched
again, so a job that resumes finds its inputs unchanged.
"""

import hashlib
import os
from collections.abc import Callable, Collection, Generator
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
from PIL import Image

from shared.errors import UserError
from shared.files import atomic, remove, trim_folder
from shared.folders import data_folder
from shared.memory.plan import GIB

VERSION = 1  # part of every key. Raise it whenever the same inputs would give other frames
CAP = 4 * GIB

Frames = Generator[np.ndarray, None, None]


def store_folder() -> Path:
    return data_folder() / "cache" / "control"


def stored(key: object, count: int, make: Callable[[], Frames]) -> Path:
    """The folder of the `count` frames that have this key. `make` is called if the store lacks them."""
    folder = store_folder() / hashlib.sha256(repr((VERSION, count, key)).encode()).hexdigest()[:32]
    if len(frame_files(folder)) != count:
        remove(folder)
        try:
            _save(folder, make())
        except OSError as error:
            if len(frame_files(folder)) != count:  # or else another worker has just made the same entry
                raise UserError(
                    f'The prepared frames cannot be saved in "{store_folder()}" ({error.strerror}). Make room there, '
                    "or set REELWRIGHT_HOME."
                ) from error
    with suppress(OSError):
        os.utime(folder)  # marks it as recently used
    return folder


def frame_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.png"))


def trim(in_use: Collection[Path]) -> None:
    trim_folder(store_folder(), CAP, in_use)


def _save(folder: Path, frames: Frames) -> None:
    with closing(frames), atomic(folder) as partial:
        partial.mkdir()
        for number, frame in enumerate(frames):
            Image.fromarray(frame).save(partial / f"{number:05}.png", compress_level=1)
