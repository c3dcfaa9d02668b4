"""Finds out, before a clip is made, whether the sound that it needs can be read."""

from pathlib import Path

from shared.media.clips import Clip
from shared.media.sound import opened, read_track
from shared.media.sound_track import Segment
from shared.media.sources import open_source
from shared.memo import remembered


@remembered
def has_sound(video: Path) -> bool:
    """Whether something that is given as a video has a sound stream. Images, animations and folders have none."""
    if type(open_source(video)) is not Clip:
        return False
    with opened(video) as (_, stream):
        return stream is not None


@remembered
def check_segment(segment: Segment) -> list[str]:
    """Decodes the segment. Raises `UserError` if it is broken, and returns notices of lesser faults."""
    for _ in read_track([segment]):
        pass
    return []
