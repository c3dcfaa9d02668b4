"""Keeps a finished job's copies of its inputs after the job has left the queue, since its video's record names them."""

import json
import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from reelwright.output import read_record
from shared.files import days_unchanged, exists, is_dir, remove

STAGING = "made"  # in a job's folder: its rendered files, until they are saved
SOURCE = "source"  # in a job's folder: the copy of a video to finish, which no record names
UNNAMED_DAYS = 30  # how long inputs outlive the last sight of their video, which may only have been moved
_VIDEO_NOTE = "video"  # in a job's folder: holds the path that its video was saved at


def note_video(folder: Path, video: str) -> None:
    """Records in a job's folder where its video is."""
    with suppress(OSError):  # then only the current output folder is searched for it
        (folder / _VIDEO_NOTE).write_bytes(os.fsencode(video))


def remove_work(folder: Path) -> None:
    """Deletes what a job that is done no longer needs."""
    remove(folder / STAGING)
    remove(folder / SOURCE)


def has_inputs(folder: Path) -> bool:
    return any(path.name not in (STAGING, SOURCE, _VIDEO_NOTE) for path in folder.glob("*"))


def clear_unnamed(folders: Collection[Path], output_folder: Path) -> None:
    """Of job folders that the queue no longer lists, deletes those that no video has named for a long time.

    A folder's modification time is when a video was last seen to name it.
    """
    overdue = {}  # the folder that each one's video was saved in
    for folder in folders:
        video = _noted_video(folder)
        if video and (exists(video) or not is_dir(video.parent)):  # its disk may be unplugged
            _touch(folder)
        elif days_unchanged(folder) > UNNAMED_DAYS:
            overdue[folder] = video.parent if video else output_folder
    if not overdue:
        return
    unnamed = set(overdue)
    for job in _recorded_jobs({output_folder, *overdue.values()}):
        unnamed -= {folder for folder in unnamed if folder.name in job}
    for folder in overdue:
        if folder in unnamed:
            remove(folder)
        else:
            _touch(folder)


def _noted_video(folder: Path) -> Path | None:
    with suppress(OSError, ValueError):
        return Path(os.fsdecode((folder / _VIDEO_NOTE).read_bytes()))
    return None


def _recorded_jobs(folders: Collection[Path]) -> Iterator[str]:
    """The job of each video in the folders and their subfolders, as JSON."""
    for folder in folders:
        for parent, subfolders, files in os.walk(folder):
            for name in [*subfolders, *(file for file in files if file.lower().endswith(".mp4"))]:
                if record := read_record(Path(parent, name)):
                    yield json.dumps(record.get("job"))


def _touch(folder: Path) -> None:
    with suppress(OSError):
        os.utime(folder)
