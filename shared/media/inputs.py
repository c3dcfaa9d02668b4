"""Loads a job's images and videos: upright, in sRGB, and over white where they are transparent."""

import os
from collections import deque
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from shared.errors import UserError
from shared.files import is_dir
from shared.media import clips, stills
from shared.memo import remembered

MAX_BYTES = 8 * 2**30  # of one video's frames in memory

AnyPath = str | os.PathLike[str]


def load_image(path: AnyPath) -> Image.Image:
    return stills.read(Path(path))


def load_video(
    path: AnyPath,
    fps: float,
    size: tuple[int, int] | None = None,
    limit: int | None = None,
    from_end: bool = False,
    start: int = 0,
) -> np.ndarray:
    """Loads a video, resampled to `fps`, as uint8 [F, H, W, 3].

    It takes `limit` frames from frame `start` on or, with `from_end`, the last `limit`. Frames are scaled to cover
    `size` (width, height) and cropped at the centre. An image is a video of one frame, and a folder of images is taken
    frame for frame.
    """
    path = Path(path)
    size = size or media_size(path)
    if count_frames(path, fps, limit) * size[0] * size[1] * 3 > MAX_BYTES:
        raise UserError(f'"{path}" would pass the limit of {MAX_BYTES // 2**30} GiB of frames. Shorten it.')
    frames = _frames(path, fps, limit if from_end else None, start)
    fitted = (np.asarray(ImageOps.fit(frame, size, Image.Resampling.LANCZOS)) for frame in frames)
    return np.stack(list(deque(fitted, limit) if from_end else islice(fitted, limit)))


@remembered
def media_size(path: AnyPath) -> tuple[int, int]:
    """Width and height as shown, from the header or the first frame."""
    path = Path(path)
    files = _still_files(path)
    return stills.size(files[0]) if files else clips.size(path)


@remembered
def count_frames(path: AnyPath, fps: float, limit: int | None = None) -> int:
    """How many frames `load_video` would give, without decoding them."""
    path = Path(path)
    count = len(_still_files(path)) or clips.count(path, fps)
    return min(count, limit or count)


def _frames(path: Path, fps: float, last: int | None, start: int) -> Iterator[Image.Image]:
    """The `last` frames if that is given, and otherwise those from `start` on."""
    if files := _still_files(path):
        return map(stills.read, files[-last:] if last else files[start:])
    if last:
        start = max(clips.count(path, fps) - last, 0)
    return clips.sample(path, fps, start)


def _still_files(path: Path) -> list[Path]:
    """The image files that a path stands for: itself, or a folder's in order. Empty for a video."""
    if not is_dir(path):
        return [path] if stills.is_still(path) else []
    files = [file for file in path.glob("[!.]*") if file.suffix.lower() in stills.SUFFIXES]
    if not files:
        raise UserError(f'The folder "{path}" holds no images. Give a video, or a folder of its frames.')
    return sorted(files, key=lambda file: (len(file.stem), file.stem.lower()))  # 9 before 10
