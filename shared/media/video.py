"""Writes a clip as an mp4 or as a folder of PNG frames. Either carries a comment, which can be read back."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from fractions import Fraction
from itertools import count
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace
from PIL import Image

from shared.files import atomic
from shared.media.ffmpeg_options import ANY_TAGS, EXACT_ROUNDING
from shared.media.sound_encoder import SoundEncoder
from shared.media.sound_track import Track, is_silent

WriteFrame = Callable[[np.ndarray], None]  # takes uint8 RGB, [height, width, 3]

COMMENT_FILE = "record.json"
_BT709 = 1  # H.273's code for the matrix, the primaries and the transfer curve alike
_FRAMES_AT_ONCE = 12  # frame threads, each of which costs RAM; PyAV's default slice threading uses few cores
# Without cpu-independent, x264's AVX-512 code writes different bytes for the same frames from one run to the next.
_X264_OPTIONS = {"crf": "16", "x264-params": "cpu-independent=1"}


@contextmanager
def mp4_writer(
    path: Path, size: tuple[int, int], fps: int | Fraction, comment: str, sound: Track = ()
) -> Iterator[WriteFrame]:
    """Yields a function that encodes one frame, in the form of H.264 that every browser plays.

    `sound` is cut or padded to the length of the frames. A silent track gives a file with no sound stream.
    The file appears at `path` only when the context ends without an error.
    """
    with ExitStack() as stack:
        partial = stack.enter_context(atomic(path))
        container = stack.enter_context(av.open(str(partial), "w", "mp4", options={"movflags": "+faststart"}))
        container.metadata["comment"] = comment
        stream = container.add_stream("libx264", rate=fps, options=_X264_OPTIONS)
        assert isinstance(stream, av.VideoStream)
        codec = stream.codec_context
        codec.width, codec.height = size
        codec.thread_type = "FRAME"
        codec.thread_count = _FRAMES_AT_ONCE
        codec.pix_fmt = "yuv420p"
        codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
        codec.color_range = ColorRange.MPEG
        sound_encoder = None if is_silent(sound) else stack.enter_context(closing(SoundEncoder(container, sound)))
        container.start_encoding()
        written = count(1)

        def write(pixels: np.ndarray) -> None:
            # Left to itself the encoder converts with BT.601, whatever the tags say.
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24").reformat(
                format="yuv420p",
                dst_colorspace=Colorspace.ITU709,
                dst_color_range=ColorRange.MPEG,
                interpolation=EXACT_ROUNDING,
            )
            container.mux(stream.encode(frame))
            if sound_encoder:
                sound_encoder.encode_until(Fraction(next(written), fps))

        yield write
        container.mux(stream.encode())  # the frames that the encoder still holds
        if sound_encoder:
            sound_encoder.flush()


@contextmanager
def png_writer(folder: Path, comment: str) -> Iterator[WriteFrame]:
    """Yields a function that saves one frame. The folder appears only when the context ends without an error."""
    with atomic(folder) as partial:
        partial.mkdir()
        (partial / COMMENT_FILE).write_text(comment, encoding="utf-8")
        numbers = count()

        def write(pixels: np.ndarray) -> None:
            Image.fromarray(pixels).save(partial / f"{next(numbers):05d}.png")

        yield write


def write_mp4(
    path: Path,
    frames: Iterable[np.ndarray],
    size: tuple[int, int],
    fps: int | Fraction,
    comment: str,
    sound: Track = (),
) -> None:
    """Writes a whole clip with `mp4_writer`."""
    with mp4_writer(path, size, fps, comment, sound) as write:
        for frame in frames:
            write(frame)


def read_comment(path: Path) -> str:
    """The comment of a video file, or of a folder of frames."""
    if path.is_dir():
        return (path / COMMENT_FILE).read_text(encoding="utf-8-sig")
    tags = read_tags(path)
    return tags.get("comment") or tags.get("description", "")


def read_tags(path: Path) -> dict[str, str]:
    """The tags of a video file, with their keys in lower case."""
    # The format is named, so that a playlist cannot pose as a video. With no decoder allowed, only the header is read.
    format = "matroska" if path.suffix.lower() in (".mkv", ".webm") else "mp4"
    with (
        path.open("rb") as file,
        av.open(file, "r", format, container_options={"codec_whitelist": "none"}, **ANY_TAGS) as container,
    ):
        return {key.lower(): value for key, value in container.metadata.items()}
