"""Decodes a file's sound with FFmpeg, which removes the encoder's delay and applies edit lists.

Samples are placed by their timestamps, so sound that starts late or has gaps stays in step with the picture.
"""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path

import av
from av.container import InputContainer
from av.stream import Disposition

from shared.errors import UserError
from shared.media.clips import JOINABLE, JUMP, VIDEO_CONTAINERS, Clip, video_streams
from shared.media.ffmpeg_options import ANY_TAGS
from shared.media.sound_resampling import DRIFT, Piece, resampled

_CONTAINERS = f"{VIDEO_CONTAINERS},mp3,wav,w64,flac,aac,ac3,eac3,aiff,caf,amr,wv,ape"
_MOST_UNNAMED_CHANNELS = 8  # up to 7.1, their number says which speakers they are for
_RUN_UP = 1.0  # seconds decoded before the start, since a packet depends on those before it
_RUN_OUT = 0.01  # and after the end, since the resampler looks ahead


class SoundFile:
    """A sound file or a video. Its attributes say what `pieces` has met so far."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.has_decoded = False
        self.unreadable = 0.0  # seconds in packets that could not be decoded
        self.gaps = 0.0  # seconds without sound, between its beginning and its end
        self.ended_at: float | None = None  # when the sound ran out, in seconds after the start, if it did

    def pieces(self, start: float | None, seconds: float) -> Generator[Piece, None, None]:
        """The sound of these seconds, and a little around them. Position 0 is at `start`.

        `start` is on the file's clock, or None for where the sound begins. Packets that cannot be decoded leave a gap.
        """
        with opened(self._path) as (container, stream):
            if stream is None:
                raise UserError(f'"{self._path}" has no sound. Give a sound file, or a video that has some.')
            if stream.codec_context is None:
                raise UserError(f'The sound of "{self._path}" is in a codec that cannot be decoded. Convert it to WAV.')
            layout = stream.codec_context.layout
            if layout.nb_channels > _MOST_UNNAMED_CHANNELS and layout.name.endswith("channels"):
                raise UserError(f'"{self._path}" has {layout.name}, and names no speakers for them. Mix it to stereo.')
            yield from resampled(self._decoded(container, stream, start, seconds))

    def _decoded(
        self, container: InputContainer, stream: av.AudioStream, start: float | None, seconds: float
    ) -> Iterator[tuple[float, av.AudioFrame]]:
        """The frames, each with its time after `start`. Seeking is not exact in MP3, so earlier packets are read."""
        tick = float(stream.time_base or 0)
        end = start or 0.0  # of the sound so far, on the file's clock
        for packet, offset in self._packets(container, stream):
            packet_time = end if packet.pts is None else packet.pts * tick + offset
            if start is not None and packet_time < start - _RUN_UP:
                end = packet_time
                continue
            try:
                frames = stream.decode(packet)
            except av.FFmpegError:
                if start is None or packet_time >= start:
                    self.unreadable += _seconds_in(packet, stream)
                continue
            for frame in frames:
                time = end if frame.pts is None else frame.pts * tick + offset
                start = time if start is None else start
                if self.has_decoded and time - end > DRIFT:
                    self._note_gap(container, max(min(time, start + seconds) - max(end, start), 0))
                end = time + frame.samples / frame.sample_rate
                self.has_decoded = True
                yield time - start, frame
            if start is not None and end > start + seconds + _RUN_OUT:
                return
        self.ended_at = 0.0 if start is None else end - start

    def _note_gap(self, container: InputContainer, seconds: float) -> None:
        """A recording can pause, but a FLAC file has a gap only where FFmpeg has passed over damage."""
        if container.format.name == "flac":
            self.unreadable += seconds
        else:
            self.gaps += seconds

    def _packets(self, container: InputContainer, stream: av.AudioStream) -> Iterator[tuple[av.Packet, float]]:
        """Each packet, with the seconds to add to its time, which undo the clock's jumps where files were joined."""
        tick = float(stream.time_base or 0)
        is_joinable = container.format.name in (*JOINABLE, "ogg")
        picture_offsets = Clip(self._path).clock_offsets() if is_joinable and video_streams(container) else []
        offset = 0.0
        previous = expected = None  # when the last packet began, and when the next one should
        for packet in container.demux(stream):
            if is_joinable and packet.pts is not None:
                time = packet.pts * tick
                if previous is not None and expected is not None and not 0 <= time + offset - previous < JUMP:
                    # Sound and picture seldom end together, so closing the sound's own gap would put it out of step.
                    offset = _nearest(picture_offsets, expected - time)
                previous = time + offset
                expected = previous + (packet.duration or 0) * tick
            yield packet, offset


def _nearest(choices: list[float], wanted: float) -> float:
    return min(choices, key=lambda choice: abs(choice - wanted), default=wanted)


def _seconds_in(packet: av.Packet, stream: av.AudioStream) -> float:
    """How much sound a packet stands for. A damaged stretch of an MP3 arrives as one long packet."""
    bit_rate = stream.codec_context.bit_rate
    by_size = 8 * packet.size / bit_rate if bit_rate else 0.0
    return max(float((packet.duration or 0) * (stream.time_base or 0)), by_size)


def _preference(stream: av.AudioStream) -> tuple[bool, bool]:
    """The first default stream is played, of those that can be decoded. An iPhone's spatial sound cannot."""
    return stream.codec_context is not None, Disposition.default in stream.disposition


@contextmanager
def opened(path: Path) -> Iterator[tuple[InputContainer, av.AudioStream | None]]:
    """Opens a file's sound stream, if it has one, and turns FFmpeg's errors into messages."""
    options = {"format_whitelist": _CONTAINERS}
    try:
        with av.open(str(path.absolute()), "r", container_options=options, **ANY_TAGS) as container:
            yield container, max(container.streams.audio, key=_preference, default=None)
    except av.FFmpegError as error:
        raise UserError(
            f'"{path}" is damaged, or in no sound format that is read ({error.strerror}). Use WAV, MP3 or M4A.'
        ) from error
