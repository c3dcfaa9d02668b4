"""Reads video files: sampled by timestamp, and rotated, stretched and coloured as a player would show them."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import repeat
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import ColorPrimaries, Colorspace, ColorTrc, VideoReformatter
from PIL import Image, ImageOps

from shared.errors import UserError
from shared.media.stills import flattened
from shared.media.video import ANY_TAGS, EXACT_ROUNDING

MAX_PIXELS = 8192 * 4320
_CONTAINERS = "mov,matroska,avi,gif,apng,mpegts,mpeg,flv,ogg,asf"  # no playlists, which name other files and hosts
_SLACK = 0.002  # seconds: containers round timestamps to milliseconds
_UNSPECIFIED = 2  # FFmpeg's number for an untagged colour space


def size(path: Path) -> tuple[int, int]:
    """The width and height as displayed."""
    with _opened(path) as (container, stream):
        for frame in container.decode(stream):
            width = _shown_width(frame, stream)
            is_sideways = round(frame.rotation / 90) % 2 == 1
            return (frame.height, width) if is_sideways else (width, frame.height)
        raise av.error.EOFError(0, "no frames")


def count(path: Path, fps: float) -> int:
    """How many frames the video has when resampled to `fps`. Nothing is decoded."""
    with _opened(path) as (container, stream):
        packets = (packet for packet in container.demux(stream) if packet.size and not packet.is_discard)
        spans = [(_start_seconds(packet), _length_seconds(packet.duration, stream)) for packet in packets]
        if not spans:
            raise av.error.EOFError(0, "no frames")
        beginning = min(start for start, _ in spans)
        end = max(start + length for start, length in spans)
        return _frames_in(end - beginning, fps)


def sample(path: Path, fps: float, first: int = 0) -> Iterator[Image.Image]:
    """The video resampled to `fps`, from frame `first` on. Frames are repeated or dropped, never blended."""
    total = count(path, fps)
    position = first  # of the next frame to yield
    converter = VideoReformatter()  # one for all frames: its table for HDR takes seconds to make
    with _opened(path) as (container, stream):
        stream.codec_context.thread_type = "AUTO"
        shown = None  # the frame that is on screen until the next one's time
        start_time = 0.0
        for number, frame in enumerate(container.decode(stream)):
            time = number * _length_seconds(0, stream) if frame.pts is None else frame.time
            if shown is None:
                start_time = time
            else:
                end = min(_frames_in(time - start_time, fps), total)
                if end > position:
                    yield from repeat(_picture(shown, stream, converter), end - position)
                    position = end
            shown = frame
        if shown is None:
            raise av.error.EOFError(0, "no frames")
        yield from repeat(_picture(shown, stream, converter), total - position)


def _frames_in(seconds: float, fps: float) -> int:
    return max(math.ceil((seconds - _SLACK) * fps), 1)


def _start_seconds(packet: av.Packet) -> float:
    timestamp = (packet.dts or 0) if packet.pts is None else packet.pts
    return float(timestamp * (packet.time_base or 0))


def _length_seconds(duration: int | None, stream: av.VideoStream) -> float:
    """How long a frame is shown: its own duration, or else one period of the stream's frame rate."""
    if duration:
        return float(duration * (stream.time_base or 0))
    return float(1 / (stream.guessed_rate or 25))


def _picture(frame: av.VideoFrame, stream: av.VideoStream, converter: VideoReformatter) -> Image.Image:
    """A decoded frame as an upright RGB image with square pixels."""
    # Players take untagged HD for BT.709, and FFmpeg would take it for BT.601.
    is_untagged_hd = frame.colorspace == _UNSPECIFIED and (frame.width >= 1280 or frame.height > 576)
    is_hdr = frame.color_trc in (ColorTrc.ARIB_STD_B67, ColorTrc.SMPTE2084)
    converted = converter.reformat(
        frame,
        width=_shown_width(frame, stream),
        format="rgba",
        src_colorspace=Colorspace.ITU709 if is_untagged_hd else None,
        interpolation=EXACT_ROUNDING,
        dst_color_trc=ColorTrc.BT709 if is_hdr else None,
        dst_color_primaries=ColorPrimaries.BT709 if is_hdr else None,
    )
    image = flattened(Image.fromarray(converted.to_ndarray()))
    if _is_mirrored(frame):
        image = ImageOps.flip(image)
    return image.rotate(round(frame.rotation / 90) * 90, expand=True)


def _is_mirrored(frame: av.VideoFrame) -> bool:
    side_data = frame.side_data.get("DISPLAYMATRIX")
    if side_data is None:
        return False
    matrix = np.frombuffer(bytes(side_data), np.int32).reshape(3, 3)
    return bool(np.linalg.det(matrix[:2, :2]) < 0)


def _shown_width(frame: av.VideoFrame, stream: av.VideoStream) -> int:
    return max(round(frame.width * (stream.sample_aspect_ratio or 1)), 1)


@contextmanager
def _opened(path: Path) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    """Opens a file's first video stream, checks its size, and turns FFmpeg's errors into messages."""
    options = {"format_whitelist": _CONTAINERS}
    try:
        with av.open(str(path.absolute()), "r", container_options=options, **ANY_TAGS) as container:
            if not container.streams.video:
                raise UserError(f'"{path}" holds no picture. Give a video.')
            stream = container.streams.video[0]
            codec = stream.codec_context
            if codec is None:
                raise UserError(f'"{path}" is in a codec that cannot be decoded. Convert it to H.264.')
            if codec.width * codec.height * max(stream.sample_aspect_ratio or 1, 1) > MAX_PIXELS:
                raise UserError(f'"{path}" has more than the limit of {MAX_PIXELS:,} pixels a frame. Scale it down.')
            yield container, stream
    except av.FFmpegError as error:
        raise UserError(
            f'"{path}" is damaged, or in no video format that is read ({error.strerror}). Use MP4.'
        ) from error
