"""Finds out, before a clip is made, whether the sound that it needs can be read."""

from pathlib import Path

import av
from av.container import InputContainer

from shared.errors import UserError
from shared.files import is_file
from shared.media.clips import Clip
from shared.media.sound_file import SoundFile, opened
from shared.media.sound_track import Segment
from shared.media.sources import open_source
from shared.memo import remembered

_MOST_UNREADABLE = 0.25  # seconds. Sound that plays well often has a bad packet, where it was cut or joined.
_SLACK = 0.25  # seconds by which a header may overstate the length, and a track fall short without a notice
_UNKNOWN_RIFF_SIZE = 2**31 - 2**16  # and above: a WAV that was written to a pipe has such a size in place of its own


@remembered
def has_sound(video: Path) -> bool:
    """Whether something that is given as a video has a sound stream. Images, animations and folders have none."""
    if type(open_source(video)) is not Clip:
        return False
    with opened(video) as (_, stream):
        return stream is not None


@remembered
def check_segment(segment: Segment) -> list[str]:
    """Decodes a segment. Raises `UserError` if it is broken, and returns notices of lesser faults."""
    path = segment.path
    if path is None:
        return []
    if not is_file(path):
        raise UserError(f'There is no file "{path}". Give a sound file, or a video that has sound.')
    file = SoundFile(path)
    for _ in file.pieces(segment.start, segment.seconds):
        pass

    if file.unreadable > _MOST_UNREADABLE or (file.unreadable and not file.has_decoded):
        raise UserError(
            f'"{path}" is damaged: about {file.unreadable:.2f} s of the sound that is needed cannot be decoded. '
            "Copy or save it again."
        )
    notices = []
    if file.unreadable:
        notices.append(f'{file.unreadable:.2f} s of "{path.name}" cannot be decoded, and are left out.')
    if file.gaps > _SLACK:
        notices.append(f'The sound of "{path.name}" has gaps of {file.gaps:.1f} s in all, which stay silent.')
    if file.ended_at is not None and file.ended_at < segment.seconds - _SLACK:
        if _is_cut_short(path):
            raise UserError(f'"{path}" is cut short: it ends before its header says. Copy or download it again.')
        if segment.start is None and not file.has_decoded:
            raise UserError(f'"{path}" holds no samples of sound. Give another file.')
        missing = segment.seconds - max(file.ended_at, 0)
        notices.append(f'The sound of "{path.name}" is {missing:.1f} s too short, so silence follows it.')
    return notices


def _is_cut_short(path: Path) -> bool:
    """Whether a file holds less than its header says. Ogg, MPEG-TS and raw streams do not say."""
    with opened(path) as (container, stream):
        assert stream is not None
        format = container.format.name.split(",")[0]
        if format in ("wav", "avi"):
            return path.stat().st_size < _riff_size(path) < _UNKNOWN_RIFF_SIZE
        if format == "matroska":  # it states only the length of its longest stream
            return _ends_before(container, list(container.streams), (container.duration or 0) / av.time_base)
        # An MP3 states its length in the header that also gives its start time. Without that, FFmpeg guesses.
        if format in ("mov", "flac") or (format == "mp3" and stream.start_time):
            return _ends_before(container, [stream], float((stream.duration or 0) * (stream.time_base or 0)))
        return False


def _riff_size(path: Path) -> int:
    with path.open("rb") as file:
        return int.from_bytes(file.read(8)[4:], "little")


def _ends_before(container: InputContainer, streams: list[av.stream.Stream], seconds: float) -> bool:
    packets = container.demux(streams)
    ends = ((packet.pts + (packet.duration or 0)) * packet.time_base for packet in packets if packet.pts is not None)
    return all(end < seconds - _SLACK for end in ends)
