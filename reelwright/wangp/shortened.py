"""Imports `keep_frames_video_source`, by making a copy of the video to continue that ends where WanGP would end it."""

import hashlib
import re
import reprlib
from contextlib import closing
from itertools import islice
from pathlib import Path

from reelwright.resolve.sound import video_sound
from shared.errors import UserError
from shared.files import stamp
from shared.folders import data_folder, user_path


def shortened(name: str, keep: str, fps: int) -> Path | None:
    """A copy of a video's first `keep` frames at `fps`, with its sound. None if that is the whole video.

    A negative number drops that many from the end. The copy is made once, so that a rerun gives the same job.
    """
    from shared.media.inputs import VideoReader, media_size  # slow to import
    from shared.media.video import write_mp4

    if not re.fullmatch(r"[-+]?[0-9]{1,9}", keep):
        raise UserError(f"keep_frames_video_source {reprlib.repr(keep)} is not a number. Write it like 49 or -8.")
    source = user_path(name)
    width, height = (max(side - side % 2, 2) for side in media_size(source))  # H.264 needs even sides
    reader = VideoReader(source, fps, (width, height))
    count = len(range(reader.count)[: int(keep)])
    if not count:
        raise UserError(
            f'keep_frames_video_source {keep} leaves none of the {reader.count} frames of "{source.name}". Keep more.'
        )
    if count == reader.count:
        return None
    digest = hashlib.sha256(repr((stamp(source), fps, count)).encode()).hexdigest()[:24]
    copy = data_folder() / "imported" / digest / f"{source.stem[:100]}.mp4"
    if not copy.exists():
        try:
            with closing(reader.frames()) as frames:
                write_mp4(copy, islice(frames, count), (width, height), fps, "", video_sound(str(source), fps))
        except OSError as error:
            raise UserError(
                f'A shorter copy of "{source.name}" cannot be saved in "{copy.parent}" ({error.strerror}). '
                "Check the disk."
            ) from error
    return copy
