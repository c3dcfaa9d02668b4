"""Reads sound with FFmpeg, a little at a time, as float32 [2 channels, samples] at 48 kHz.

Samples are placed by their timestamps, not by counting them. So sound that starts late or has gaps stays in step with
the picture. FFmpeg itself removes an encoder's delay and applies edit lists.
"""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from fractions import Fraction
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition

from shared.errors import UserError
from shared.media.sound_track import Segment, Track

RATE = 48_000

_CONTAINERS = "mov,matroska,avi,mpegts,mpeg,flv,ogg,asf,mp3,wav,w64,flac,aac,ac3,eac3,aiff,caf,amr,wv,ape"
_DRIFT = 0.015  # seconds by which timestamps may differ from the count of samples: under a frame at 60 fps
_RUN_UP = 1.0  # seconds decoded before a segment starts, since a packet depends on those before it


class Piece(NamedTuple):
    """Samples, and where they lie on their file's clock."""

    position: int  # in samples
    samples: np.ndarray


def read_track(track: Track) -> Generator[np.ndarray, None, None]:
    """A track's samples, in chunks of at most a few seconds."""
    # The borders are rounded, and not the lengths, so that rounding does not add up over many segments.
    borders = [round(time * RATE) for time in accumulate((segment.seconds for segment in track), initial=0.0)]
    for segment, (start, end) in zip(track, pairwise(borders), strict=True):
        yield from _read_segment(segment, end - start)


def silence(length: int) -> Iterator[np.ndarray]:
    for done in range(0, length, RATE):
        yield np.zeros((2, min(RATE, length - done)), np.float32)


def _read_segment(segment: Segment, length: int) -> Iterator[np.ndarray]:
    """Exactly `length` samples. Gaps are filled with silence, and samples that overlap earlier ones are left out."""
    if segment.path is None:
        yield from silence(length)
        return
    first = None if segment.start is None else round(segment.start * RATE)
    done = 0
    with closing(pieces(segment.path, segment.start)) as decoded:
        for position, samples in decoded:
            if first is None:
                first = position
            place = position - first
            yield from silence(min(place, length) - done)
            done = max(done, min(place, length))
            wanted = samples[:, max(done - place, 0) : max(length - place, 0)]
            if wanted.size:
                yield wanted
                done += wanted.shape[1]
            if done == length:
                break
    yield from silence(length - done)


def pieces(path: Path, start: float | None) -> Generator[Piece, None, None]:
    """A file's sound from a little before `start`, or from its beginning."""
    with opened(path) as (container, stream):
        if stream is None:
            raise UserError(f'"{path}" has no sound.')
        yield from _converted(_decoded(container, stream, start))


def _decoded(
    container: InputContainer, stream: av.AudioStream, start: float | None
) -> Iterator[tuple[float | None, av.AudioFrame]]:
    tick = float(stream.time_base or 0)
    for packet in container.demux(stream):
        if start is not None and packet.pts is not None and packet.pts * tick < start - _RUN_UP:
            continue
        for frame in stream.decode(packet):
            yield None if frame.pts is None else frame.pts * tick, frame


def _converted(frames: Iterable[tuple[float | None, av.AudioFrame]]) -> Iterator[Piece]:
    run = None
    for time, frame in frames:
        if run is None:
            run = _Run(frame, time or 0.0)
        elif not run.goes_on_with(frame, time):
            yield from run.convert(None)
            run = _Run(frame, run.end if time is None else time)
        yield from run.convert(frame)
    if run:
        yield from run.convert(None)


class _Run:
    """Resamples frames that have one format and follow each other without a gap."""

    def __init__(self, first: av.AudioFrame, start: float) -> None:
        self.end = start  # of the frames so far, in seconds
        self._position = round(start * RATE)
        self._format = _format_of(first)
        rate, format, layout = self._format
        # FFmpeg would make mono quieter by sharing it between two channels, and let a mix of 5.1 clip.
        mixed = "mono" if first.layout.nb_channels == 1 else "stereo"
        self._graph = av.filter.Graph()
        self._graph.link_nodes(
            self._graph.add_abuffer(sample_rate=rate, format=format, layout=layout, time_base=Fraction(1, rate)),
            self._graph.add("aresample", f"{RATE}:out_sample_fmt=fltp:out_chlayout={mixed}:rematrix_maxval=1"),
            self._graph.add("abuffersink"),
        ).configure()

    def goes_on_with(self, frame: av.AudioFrame, time: float | None) -> bool:
        return _format_of(frame) == self._format and (time is None or abs(time - self.end) <= _DRIFT)

    def convert(self, frame: av.AudioFrame | None) -> Iterator[Piece]:
        """None ends the run, and gives the samples that the resampler still holds."""
        if frame is not None:
            self.end += frame.samples / frame.sample_rate
            frame.pts = None
        self._graph.push(frame)
        while True:
            try:
                converted = self._graph.pull()
            except (av.BlockingIOError, av.EOFError):
                return
            assert isinstance(converted, av.AudioFrame)
            samples = np.nan_to_num(converted.to_ndarray(), posinf=0, neginf=0)  # the encoder stops at either
            yield Piece(self._position, np.broadcast_to(samples, (2, converted.samples)))
            self._position += converted.samples


def _format_of(frame: av.AudioFrame) -> tuple[int, str, str]:
    return frame.sample_rate, frame.format.name, frame.layout.name


@contextmanager
def opened(path: Path) -> Iterator[tuple[InputContainer, av.AudioStream | None]]:
    """Opens a file's sound stream, if it has one, and turns FFmpeg's errors into messages."""
    options = {"format_whitelist": _CONTAINERS}
    try:
        with av.open(str(path.absolute()), "r", container_options=options) as container:
            # The first default stream, as in players.
            streams = container.streams.audio
            yield container, max(streams, key=lambda stream: Disposition.default in stream.disposition, default=None)
    except av.FFmpegError as error:
        raise UserError(f'"{path}" is damaged, or in no sound format that is read ({error.strerror}).') from error
