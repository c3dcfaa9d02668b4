"""Turns decoded video frames into what a player shows: deinterlaced, cropped, with square pixels, and upright."""

import re
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fractions import Fraction
from itertools import chain, groupby

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from PIL import Image, ImageOps

from shared.media import srgb

_LOG_LEVEL_LOCK = threading.Lock()  # FFmpeg has one log level for the whole process


class Display:
    """Shows the frames of one stream, turned as its first frame says. `profile` is an animated PNG's ICC profile."""

    def __init__(self, stream: av.VideoStream, first: av.VideoFrame, profile: bytes | None = None) -> None:
        codec = stream.codec_context.name
        self._pixel_aspect = stream.sample_aspect_ratio or Fraction(1)
        self._margins = _margins(stream)
        self._quarter_turns = round(first.rotation / 90)
        # PyAV frees the name of a PNG's profile twice, and so crashes, once that frame's side data is looked at.
        has_safe_side_data = codec not in ("png", "apng")
        self._is_mirrored = has_safe_side_data and _is_mirrored(first)
        if has_safe_side_data:
            profile = _side_data(first, "ICC_PROFILE")
        self._profile = profile or srgb.gamut_profile(first.color_primaries, first.color_trc)
        self._is_uncompressed = codec == "rawvideo"
        self._converter = VideoReformatter()

    def size(self, frame: av.VideoFrame) -> tuple[int, int]:
        width, height = self._unrotated_size(frame)
        return (height, width) if self._quarter_turns % 2 else (width, height)

    def picture(self, frame: av.VideoFrame) -> Image.Image:
        image = srgb.from_frame(frame, self._converter).crop(self._visible_box(frame))
        if self._is_uncompressed and not image.getchannel("A").getbbox():
            image = image.convert("RGB")  # 32-bit AVI often leaves its fourth byte unused, at zero
        image = srgb.flattened(image, self._profile).resize(self._unrotated_size(frame))
        if self._is_mirrored:
            image = ImageOps.flip(image)
        return image.rotate(self._quarter_turns * 90, expand=True)

    def _visible_box(self, frame: av.VideoFrame) -> tuple[int, int, int, int]:
        left, right, top, bottom = self._margins
        if left + right >= frame.width or top + bottom >= frame.height:
            return 0, 0, frame.width, frame.height  # players too ignore a crop that leaves nothing
        return left, top, frame.width - right, frame.height - bottom

    def _unrotated_size(self, frame: av.VideoFrame) -> tuple[int, int]:
        left, top, right, bottom = self._visible_box(frame)
        return max(round((right - left) * self._pixel_aspect), 1), bottom - top


def deinterlaced(frames: Iterable[av.VideoFrame]) -> Iterator[av.VideoFrame]:
    """The same frames with the same timestamps, but without the combs of those that are interlaced."""
    runs = groupby(frames, lambda frame: (frame.interlaced_frame, frame.width, frame.height, frame.format.name))
    for (is_interlaced, *_), run in runs:
        yield from _through_bwdif(run) if is_interlaced else run


def _through_bwdif(frames: Iterator[av.VideoFrame]) -> Iterator[av.VideoFrame]:
    first = next(frames)
    graph = av.filter.Graph()
    source = graph.add_buffer(width=first.width, height=first.height, format=first.format, time_base=Fraction(1))
    graph.link_nodes(source, graph.add("bwdif", "mode=send_frame"), graph.add("buffersink")).configure()
    timestamps: deque[int | None] = deque()  # the filter would double them
    for frame in chain([first], frames, [None]):  # None flushes the filter
        if frame:
            timestamps.append(frame.pts)
        graph.vpush(frame)
        with suppress(av.BlockingIOError, av.EOFError):  # it wants another frame, or has ended
            while True:
                filtered = graph.vpull()
                filtered.pts = timestamps.popleft()
                yield filtered


def _side_data(frame: av.VideoFrame, kind: str) -> bytes | None:
    data = frame.side_data.get(kind)
    return None if data is None else bytes(data)


def _is_mirrored(frame: av.VideoFrame) -> bool:
    data = _side_data(frame, "DISPLAYMATRIX")
    if data is None:
        return False
    matrix = np.frombuffer(data, np.int32).reshape(3, 3)
    return bool(np.linalg.det(matrix[:2, :2]) < 0)


def _margins(stream: av.VideoStream) -> tuple[int, ...]:
    """The pixels that the container crops on the left, right, top and bottom: MP4's `clap`, Matroska's `PixelCrop`.

    Decoders apply only a codec's own crop. PyAV gives the container's nowhere but in the summary that FFmpeg logs.
    """
    with _LOG_LEVEL_LOCK:
        level = av.logging.get_level()
        av.logging.set_level(av.logging.INFO)
        try:
            summary = stream.container.dumps_format()  # type: ignore[attr-defined]  # missing from PyAV's stubs
        finally:
            av.logging.set_level(level)
    for section in re.split(r"^ +Stream #0:", summary, flags=re.MULTILINE):
        crop = re.search(r"^ +Frame cropping: (\d+)/(\d+)/(\d+)/(\d+)$", section, re.MULTILINE | re.IGNORECASE)
        if crop and re.match(rf"{stream.index}\b", section):
            return tuple(map(int, crop.groups()))
    return 0, 0, 0, 0
