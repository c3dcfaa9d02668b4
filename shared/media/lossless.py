"""Keeps frames on disk exactly as they are, between sampling and finishing.

The file is MagicYUV in a QuickTime container. Each frame is stored on its own, and the header counts them. The header
is written last, so a file that was cut short does not open.
"""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer

from shared.errors import UserError
from shared.files import atomic
from shared.media.video import WriteFrame

SUFFIX = ".mov"
_PLANAR_RGB = "gbrp"  # PyAV takes and gives this format as [height, width, RGB], so FFmpeg converts nothing


class DamagedFramesError(UserError):
    """A file of frames is missing or cannot be read."""


@contextmanager
def lossless_writer(path: Path, size: tuple[int, int]) -> Iterator[WriteFrame]:
    """Yields a function that stores one frame. The file appears only when the context ends without an error."""
    width, height = size
    with atomic(path) as partial, av.open(str(partial), "w", "mov") as container:
        stream = container.add_stream("magicyuv", rate=16)  # the rate is for players only
        assert isinstance(stream, av.VideoStream)
        codec = stream.codec_context
        codec.width, codec.height = size
        codec.pix_fmt = _PLANAR_RGB
        container.start_encoding()

        def write(pixels: np.ndarray) -> None:
            if pixels.shape != (height, width, 3):  # the encoder would scale it
                raise ValueError(f"A frame of shape {pixels.shape} does not fit a clip of {width}x{height}.")
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format=_PLANAR_RGB)))

        yield write
        container.mux(stream.encode())


class LosslessFrames:
    """A file that `lossless_writer` wrote. It has a `size` and a `count`, and is open only while frames are read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._opened() as (_, stream):
            self.size = (stream.codec_context.width, stream.codec_context.height)
            self.count = stream.frames

    def frames(self, start: int = 0) -> Generator[np.ndarray, None, None]:
        """The frames from `start` to the end, one at a time. Those before it are not decoded."""
        with self._opened() as (container, stream):
            missing = self.count - start
            for packet in islice(container.demux(stream), start, None):
                for frame in stream.decode(packet):
                    missing -= 1
                    yield frame.to_ndarray(format=_PLANAR_RGB)
            if missing > 0:
                raise av.error.EOFError(0, f"{missing} frames are missing")

    @contextmanager
    def _opened(self) -> Iterator[tuple[InputContainer, av.VideoStream]]:
        try:
            with av.open(str(self.path.absolute()), "r", "mov") as container:
                if not container.streams.video or container.streams.video[0].codec_context is None:
                    raise av.error.EOFError(0, "no frames")
                yield container, container.streams.video[0]
        except av.FFmpegError as error:
            raise DamagedFramesError(
                f'The saved frames in "{self.path}" cannot be read ({error.strerror}). Delete that file, and run again.'
            ) from error
