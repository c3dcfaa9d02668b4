"""Gives a video another sound track and comment, and copies its picture without encoding it again."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from fractions import Fraction
from pathlib import Path

import av
from av.container import InputContainer

from shared.files import atomic, is_file
from shared.media.ffmpeg_options import ANY_TAGS
from shared.media.sound_encoder import SoundEncoder
from shared.media.sound_track import Track, is_silent


def can_remux(video: Path) -> bool:
    """Whether it is an mp4 with one picture stream, which starts at once and is in the form that we would write."""
    if not is_file(video):
        return False
    try:
        with _opened(video) as container:
            if len(container.streams.video) != 1:
                return False
            stream = container.streams.video[0]
            codec = stream.codec_context
            return bool(codec) and (codec.name, codec.pix_fmt, stream.start_time) == ("h264", "yuv420p", 0)
    except av.FFmpegError:
        return False


def remux(video: Path, path: Path, seconds: Fraction, comment: str, sound: Track) -> None:
    """Writes the picture of a video that `can_remux`, which lasts `seconds`, with this sound and this comment."""
    with ExitStack() as stack:
        source = stack.enter_context(_opened(video))
        partial = stack.enter_context(atomic(path))
        container = stack.enter_context(av.open(str(partial), "w", "mp4", options={"movflags": "+faststart"}))
        container.metadata["comment"] = comment
        picture = container.add_stream_from_template(source.streams.video[0])
        encoder = None if is_silent(sound) else stack.enter_context(closing(SoundEncoder(container, sound)))
        for packet in source.demux(source.streams.video[0]):
            if packet.dts is None:
                continue  # the empty packet that marks the end
            if encoder:
                encoder.encode_until(min(packet.dts * packet.time_base, seconds))
            packet.stream = picture
            container.mux(packet)
        if encoder:
            encoder.encode_until(seconds)
            encoder.flush()


@contextmanager
def _opened(video: Path) -> Iterator[InputContainer]:
    with av.open(str(video.absolute()), "r", "mp4", **ANY_TAGS) as container:
        yield container
