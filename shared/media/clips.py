"""Video files, sampled by timestamp and shown as a player would show them."""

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
_UNSPECIFIED = 2


def size(path: Path) -> tuple[int, int]:
    with _opened(path) as (container, stream):
        for frame in container.decode(stream):
            width = _shown_width(frame, stream)
            return (frame.height, width) if round(frame.rotation / 90) % 2 else (width, frame.height)
        raise av.error.EOFError(0, "no frames")


def count(path: Path, fps: float) -> int:
    with _opened(path) as (container, stream):
        packets = (packet for packet in container.demux(stream) if packet.size and not packet.is_discard)
        spans = [(_start(packet), _length(packet.duration, stream)) for packet in packets]
        if not spans:
            raise av.error.EOFError(0, "no frames")
        return _ticks(max(start + length for start, length in spans) - min(spans)[0], fps)


def sample(path: Path, fps: float, first: int = 0) -> Iterator[Image.Image]:
    """The frame on show at each tick of `fps`, from tick `first` to the last that `count` gives."""
    tick, total = first, count(path, fps)
    converter = VideoReformatter()  # one for all frames: its table for HDR takes seconds to make
    with _opened(path) as (container, stream):
        stream.codec_context.thread_type = "AUTO"
        shown, origin = None, 0.0
        for number, frame in enumerate(container.decode(stream)):
            time = number * _length(0, stream) if frame.pts is None else frame.time
            if shown is None:
                origin = time
            elif (end := min(_ticks(time - origin, fps), total)) > tick:
                yield from repeat(_picture(shown, stream, converter), end - tick)
                tick = end
            shown = frame
        if shown is None:
            raise av.error.EOFError(0, "no frames")
        yield from repeat(_picture(shown, stream, converter), total - tick)


def _ticks(seconds: float, fps: float) -> int:
    return max(math.ceil((seconds - _SLACK) * fps), 1)


def _start(packet: av.Packet) -> float:
    return float(((packet.dts or 0) if packet.pts is None else packet.pts) * (packet.time_base or 0))


def _length(duration: int | None, stream: av.VideoStream) -> float:
    return float(duration * (stream.time_base or 0) if duration else 1 / (stream.guessed_rate or 25))


def _picture(frame: av.VideoFrame, stream: av.VideoStream, converter: VideoReformatter) -> Image.Image:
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
    image, matrix = flattened(Image.fromarray(converted.to_ndarray())), frame.side_data.get("DISPLAYMATRIX")
    is_mirrored = matrix is not None and np.linalg.det(np.frombuffer(bytes(matrix), np.int32).reshape(3, 3)[:2, :2]) < 0
    return (ImageOps.flip(image) if is_mirrored else image).rotate(round(frame.rotation / 90) * 90, expand=True)


def _shown_width(frame: av.VideoFrame, stream: av.VideoStream) -> int:
    return max(round(frame.width * (stream.sample_aspect_ratio or 1)), 1)


@contextmanager
def _opened(path: Path) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    options = {"format_whitelist": _CONTAINERS}
    try:
        with av.open(str(path.absolute()), "r", container_options=options, **ANY_TAGS) as container:
            if not container.streams.video:
                raise UserError(f'"{path}" holds no picture. Give a video.')
            stream = container.streams.video[0]
            if (codec := stream.codec_context) is None:
                raise UserError(f'"{path}" is in a codec that cannot be decoded. Convert it to H.264.')
            if codec.width * codec.height * max(stream.sample_aspect_ratio or 1, 1) > MAX_PIXELS:
                raise UserError(f'"{path}" has more than the limit of {MAX_PIXELS:,} pixels a frame. Scale it down.')
            yield container, stream
    except av.FFmpegError as error:
        raise UserError(
            f'"{path}" is damaged, or in no video format that is read ({error.strerror}). Use MP4.'
        ) from error
