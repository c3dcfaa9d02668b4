"""Loads a job's images and videos: upright, in sRGB, and over white where they are transparent."""

import os
from collections import deque
from collections.abc import Generator
from contextlib import closing
from itertools import groupby, islice, repeat, tee
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from shared.errors import UserError
from shared.media import stills
from shared.media.sources import open_source
from shared.memo import remembered

MAX_BYTES = 8 * 2**30  # of one video's frames in memory

AnyPath = str | os.PathLike[str]


class VideoReader:
    """Reads a video, resampled to `fps`. Its frames are scaled to cover `size` and cropped at the centre.

    Reads that move forward decode the file once in all, if each overlaps the one before by at most `overlap` frames.
    The file stays open between them, until `close`.
    """

    def __init__(self, path: AnyPath, fps: float, size: tuple[int, int] | None = None, overlap: int = 0) -> None:
        self._path = Path(path)
        self._fps = fps
        self._source = open_source(self._path)
        self._size = size
        self.timeline = self._source.timeline(fps)
        self.timeline.check_length(self._path)
        self.count = self.timeline.count_frames(fps)
        self._open_frames: Generator[np.ndarray, None, None] | None = None
        self._position = 0  # of the next of the open frames
        self._recent: deque[np.ndarray] = deque(maxlen=overlap)  # the frames just before it

    def time_of(self, frame: int) -> float:
        """The moment of the source that a frame shows, in seconds on the clock that the file's sound follows."""
        return self.timeline.time_of(frame, self._fps)

    def read(self, start: int = 0, limit: int | None = None) -> np.ndarray:
        """At most `limit` frames from frame `start` on, as uint8 [F, H, W, 3]."""
        width, height = self._size = self._size or self._source.size()
        length = min(self.count - start, limit or self.count)
        if length * width * height * 3 > MAX_BYTES:
            raise UserError(f'"{self._path}" would pass the limit of {MAX_BYTES // 2**30} GiB of frames. Shorten it.')
        if self._open_frames is None or not self._position - len(self._recent) <= start <= self._position:
            self.close()
            self._open_frames = self.frames(start)
            self._position = start
        repeated = list(self._recent)[len(self._recent) - (self._position - start) :][:length]
        try:
            new = list(islice(self._open_frames, length - len(repeated)))
        except BaseException:
            self.close()  # a generator that has raised gives nothing more
            raise
        self._recent.extend(new)
        self._position += len(new)
        return np.stack(repeated + new)

    def frames(self, start: int = 0) -> Generator[np.ndarray, None, None]:
        """The frames from `start` to the end, one at a time. A picture that is repeated is converted once."""
        size = self._size or self._source.size()
        picks = (self.timeline.picture_of(frame, self._fps) for frame in range(start, self.count))
        runs, runs_again = tee((number, sum(1 for _ in run)) for number, run in groupby(picks))
        with closing(self._source.pictures(number for number, _ in runs)) as pictures:
            for picture, (_, length) in zip(pictures, runs_again, strict=True):
                yield from repeat(np.asarray(ImageOps.fit(picture, size, Image.Resampling.LANCZOS)), length)

    def close(self) -> None:
        """Closes the file. A later read opens it again."""
        if self._open_frames is not None:
            self._open_frames.close()
        self._open_frames = None
        self._recent.clear()


def load_image(path: AnyPath) -> Image.Image:
    return stills.read(Path(path))


@remembered
def is_animation(path: AnyPath) -> bool:
    """Whether an image file holds more frames than the one that `load_image` gives."""
    with stills.opened(Path(path)) as image:
        return stills.is_animated(image)


def load_video(
    path: AnyPath,
    fps: float,
    size: tuple[int, int] | None = None,
    limit: int | None = None,
    from_end: bool = False,
) -> np.ndarray:
    """Loads a video's first `limit` frames or, with `from_end`, its last, as `VideoReader` gives them.

    An image is a video of one frame, and a folder of images is taken frame for frame.
    """
    with closing(VideoReader(path, fps, size)) as reader:
        start = max(reader.count - limit, 0) if from_end and limit else 0
        return reader.read(start, limit)


@remembered
def media_size(path: AnyPath) -> tuple[int, int]:
    """Width and height as shown, from the header or the first frame."""
    return open_source(Path(path)).size()


@remembered
def count_frames(path: AnyPath, fps: float) -> int:
    """How many frames the video has at `fps`. At most its first is decoded."""
    return VideoReader(path, fps).count
