"""Everything that can be given as a video: a video file, an animated image, one image, or a folder of images."""

import struct
from collections.abc import Generator, Iterable
from itertools import pairwise
from pathlib import Path
from typing import Protocol

from PIL import Image

from shared.errors import UserError
from shared.files import is_dir
from shared.media import stills
from shared.media.clips import Clip
from shared.media.timeline import Timeline


class Source(Protocol):
    """Numbered pictures, each with its time."""

    def size(self) -> tuple[int, int]:
        """The width and height as displayed."""

    def timeline(self, fps: float) -> Timeline:
        """The pictures' times, found without decoding them all. Images that have no times are spaced at `fps`."""

    def pictures(self, numbers: Iterable[int]) -> Generator[Image.Image, None, None]:
        """The pictures with these rising numbers, as a player shows them."""


def open_source(path: Path) -> Source:
    """The source at a path. A file is known by its contents, not by its name."""
    if is_dir(path):
        return Images(_images_in(path))
    try:
        with stills.opened(path) as image:
            if not stills.is_animated(image):
                return Images([path])
            if image.format == "WEBP":
                return AnimatedWebp(path)
            if image.format == "AVIF":
                return AnimatedAvif(path)
            return GifOrApng(path, image.info.get("icc_profile"), is_png=image.format == "PNG")
    except stills.NotAnImageError:
        return Clip(path)


class Images:
    """Image files that are taken frame for frame."""

    def __init__(self, files: list[Path]) -> None:
        self._files = files

    def size(self) -> tuple[int, int]:
        return stills.size(self._files[0])

    def timeline(self, fps: float) -> Timeline:
        return Timeline.at_rate(len(self._files), fps)

    def pictures(self, numbers: Iterable[int]) -> Generator[Image.Image, None, None]:
        return (stills.read(self._files[number]) for number in numbers)


class GifOrApng(Clip):
    """An animated image that FFmpeg decodes. Unlike Pillow, it gives the delays without decoding."""

    def timeline(self, fps: float) -> Timeline:
        return _as_animation(super().timeline(fps))


class _Animation:
    """An animated image that Pillow decodes, because FFmpeg would refuse it or lose its transparency."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def size(self) -> tuple[int, int]:
        return stills.size(self._path)

    def pictures(self, numbers: Iterable[int]) -> Generator[Image.Image, None, None]:
        with stills.opened(self._path) as image:
            for number in numbers:
                image.seek(number)
                yield stills.shown(image)


class AnimatedAvif(_Animation):
    def timeline(self, fps: float) -> Timeline:
        return _as_animation(Clip(self._path).timeline(fps))  # its container is MP4's


class AnimatedWebp(_Animation):
    def timeline(self, fps: float) -> Timeline:
        """Reads the delays from the file's chunks. Pillow tells a picture's delay only after decoding it."""
        delays = []
        with self._path.open("rb") as file:
            _, riff_length, _ = struct.unpack("<4sI4s", file.read(12))
            while file.tell() < riff_length:
                kind, length = struct.unpack("<4sI", file.read(8))
                end = file.tell() + length + length % 2
                if kind == b"ANMF":  # a picture: its place and size in 12 bytes, then its delay in 3
                    delays.append(int.from_bytes(file.read(15)[12:], "little"))
                file.seek(end)
        return Timeline.of_delays(delays)


def _as_animation(timeline: Timeline) -> Timeline:
    """Applies the rules for an animation's delays, if they are whole milliseconds."""
    delays = [1000 * (end - start) for start, end in pairwise([*timeline.starts, timeline.end])]
    if any(abs(delay - round(delay)) > 0.05 for delay in delays):
        return timeline
    return Timeline.of_delays([round(delay) for delay in delays])


def _images_in(folder: Path) -> list[Path]:
    files = [file for file in folder.glob("[!.]*") if file.suffix.lower() in stills.SUFFIXES]
    if not files:
        raise UserError(f'The folder "{folder}" holds no images. Give a video, or a folder of its frames.')
    return sorted(files, key=lambda file: (len(file.stem), file.stem.lower()))  # 9 before 10
