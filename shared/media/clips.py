"""Reads video files with FFmpeg: finds the picture stream, puts its pictures in order and in time, and decodes them."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import av
from av.codec.context import Flags
from av.container import InputContainer
from av.stream import Disposition
from PIL import Image

from shared.errors import UserError
from shared.media.display import Display, deinterlaced
from shared.media.ffmpeg_options import ANY_TAGS
from shared.media.timeline import Timeline

MAX_PIXELS = 8192 * 4320
VIDEO_CONTAINERS = "mov,matroska,avi,gif,apng,mpegts,mpeg,flv,ogg,asf"  # no playlists, which name other files and hosts
JOINABLE = ("mpegts", "mpeg")  # such files are joined end to end, so their clock can jump
JUMP = 10.0  # seconds; FFmpeg's own threshold
_PHOTO_BRANDS = ("heic", "heix", "mif1", "avif")
_NOT_THE_VIDEO = Disposition.attached_pic | Disposition.timed_thumbnails  # cover art and chapter pictures
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own decoders ignore WebM's transparency


class _Stamps(NamedTuple):
    """A packet's times, in ticks of its stream's time base."""

    pts: int | None  # when it is shown
    dts: int | None  # when it is decoded
    duration: int | None
    is_cut: bool  # by an edit list


@dataclass(frozen=True)
class _Index:
    """A stream's timeline, and how to tell which of its pictures a decoded frame is."""

    timeline: Timeline
    picture_of_packet: dict[int, int] | None  # None if the file does not say, so that decoded frames are counted
    clock_offsets: list[float]


class Clip:
    """A video file. `profile` is an animated PNG's ICC profile."""

    def __init__(self, path: Path, profile: bytes | None = None, is_png: bool = False) -> None:
        self._path = path
        self._profile = profile
        # Browsers' rate for an APNG without delays. PyAV 19 warns if another format is given the option.
        self._options = {"default_fps": "10"} if is_png else {}

    def size(self) -> tuple[int, int]:
        with _opened(self._path, self._options) as (container, stream):
            first = _first_frame(container, stream)
            return Display(stream, first).size(first)

    def timeline(self, fps: float) -> Timeline:
        return self._index.timeline

    def clock_offsets(self) -> list[float]:
        """The seconds that the timeline adds to the timestamps of each recording, in a file that joins several."""
        return self._index.clock_offsets

    def pictures(self, numbers: Iterable[int]) -> Generator[Image.Image, None, None]:
        """The pictures with these rising numbers. One that cannot be decoded is replaced by the one before it."""
        picture_of_packet = self._index.picture_of_packet
        with _opened(self._path, self._options) as (container, stream):
            frames = deinterlaced(_decoded(container, stream, "AUTO"))
            numbered = (
                (count if picture_of_packet is None else picture_of_packet.get(frame.pts or 0, 0), frame)
                for count, frame in enumerate(frames)
            )
            upcoming = next(numbered, None)
            if upcoming is None:
                raise av.error.EOFError(0, "no frames")
            on_screen = upcoming[1]
            display = Display(stream, on_screen, self._profile)
            for number in numbers:
                while upcoming and upcoming[0] <= number:
                    on_screen = upcoming[1]
                    upcoming = next(numbered, None)
                yield display.picture(on_screen)

    @cached_property
    def _index(self) -> _Index:
        with _opened(self._path, self._options) as (container, stream):
            first_packet = _first_frame(container, stream).pts or 0
        with _opened(self._path, self._options) as (container, stream):
            stamps = [_Stamps(p.pts, p.dts, p.duration, p.is_discard) for p in _packets(container, stream)]
            if stream.codec_context.has_b_frames and any(stamp.pts is None for stamp in stamps):
                stamps = [stamp._replace(pts=None) for stamp in stamps]  # the two clocks do not mix
            spans, offsets = _spans(stamps, stream)
            is_order_known = _is_order_known([start for start, _ in spans.values()], stream)
        # A recording can begin with packets that refer to earlier ones, which it lacks. Players skip them.
        beginning = spans[first_packet][0] if first_packet in spans else min(spans.values())[0]
        packets = sorted((packet for packet in spans if spans[packet][0] >= beginning), key=lambda key: spans[key][0])
        timeline = Timeline([spans[packet][0] for packet in packets], spans[packets[-1]][1])
        picture_of_packet = {packet: picture for picture, packet in enumerate(packets)}
        return _Index(timeline, picture_of_packet if is_order_known else None, offsets)


def _is_order_known(starts: list[float], stream: av.VideoStream) -> bool:
    """Whether the packets' times say which picture each becomes. B-frames are stored out of order."""
    codec = stream.codec_context
    if not codec.has_b_frames:
        return True
    if codec.name == "mpeg4":  # Xvid and DivX pack a B-frame into another frame's packet
        return False
    # Times that only rise are those of decoding. AVI and ASF store no others, nor do files that were copied from them.
    return any(later < earlier for earlier, later in pairwise(starts))


def _spans(stamps: list[_Stamps], stream: av.VideoStream) -> tuple[dict[int, tuple[float, float]], list[float]]:
    """The start and end in seconds of each packet that is shown, by its number. Also returns the clock offsets."""
    tick = float(stream.time_base or 0)
    period = float(1 / (stream.guessed_rate or 25))
    is_joinable = stream.container.format.name in JOINABLE

    spans = {}
    previous = 0.0  # when the last packet was decoded
    expected = 0.0  # when the next one should be
    offset = 0.0  # undoes the jumps of the clock
    offsets = [offset]
    for number, stamp in enumerate(stamps):
        length = stamp.duration * tick if stamp.duration else period
        decoded_at = expected if stamp.dts is None else stamp.dts * tick + offset
        if is_joinable and number > 0 and not 0 <= decoded_at - previous < JUMP:
            offset += expected - decoded_at
            offsets.append(offset)
            decoded_at = expected
        previous = decoded_at
        expected = decoded_at + length
        start = decoded_at if stamp.pts is None else stamp.pts * tick + offset
        if not stamp.is_cut:
            spans[number] = start, start + length
    if not spans:
        raise av.error.EOFError(0, "no frames")
    return spans, offsets


def video_streams(container: InputContainer) -> list[av.VideoStream]:
    return [stream for stream in container.streams.video if not stream.disposition & _NOT_THE_VIDEO]


def _packets(container: InputContainer, stream: av.VideoStream) -> Iterator[av.Packet]:
    return (packet for packet in container.demux(stream) if packet.size)


def _decoded(container: InputContainer, stream: av.VideoStream, threading: str) -> Iterator[av.VideoFrame]:
    """The frames in the order of display. Each has, as its `pts`, the number of the packet that it came from."""
    decoder = stream.codec_context
    has_alpha = any(key.lower() == "alpha_mode" and value == "1" for key, value in stream.metadata.items())
    if has_alpha and decoder.name in _ALPHA_DECODERS:
        decoder = _alpha_decoder(stream)
    decoder.thread_type = threading
    decoder.flags |= Flags.unaligned  # or FFmpeg may leave part of a crop on the left undone
    for number, packet in enumerate(_packets(container, stream)):
        packet.pts = number
        yield from decoder.decode(packet)
    yield from decoder.decode(None)


def _alpha_decoder(stream: av.VideoStream) -> av.VideoCodecContext:
    own = stream.codec_context
    decoder = av.CodecContext.create(_ALPHA_DECODERS[own.name], "r")
    assert isinstance(decoder, av.VideoCodecContext)
    decoder.color_primaries = own.color_primaries
    decoder.color_trc = own.color_trc
    return decoder


def _first_frame(container: InputContainer, stream: av.VideoStream) -> av.VideoFrame:
    for frame in _decoded(container, stream, "SLICE"):  # frame threads would decode several
        return frame
    raise av.error.EOFError(0, "no frames")


@contextmanager
def _opened(path: Path, options: dict[str, str]) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    """Opens a file's video stream, checks its size, and turns FFmpeg's errors into messages."""
    options = options | {"format_whitelist": VIDEO_CONTAINERS}
    try:
        with av.open(str(path.absolute()), "r", container_options=options, **ANY_TAGS) as container:
            if container.metadata.get("major_brand") in _PHOTO_BRANDS:  # FFmpeg would give one of its tiles
                raise UserError(f'"{path}" is a HEIC or AVIF photo that cannot be read. Save it again, or as a JPEG.')
            streams = video_streams(container)
            if not streams:
                raise UserError(f'"{path}" holds no moving picture. Give a video.')
            # The first default stream, as in players. One that holds a single picture is a poster.
            stream = max(streams, key=lambda stream: (stream.frames != 1, Disposition.default in stream.disposition))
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
