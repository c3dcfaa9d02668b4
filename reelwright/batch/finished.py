"""Recognises the jobs of a batch whose videos already exist.

Each video's record holds a mark: a hash of the job's options and input files. The videos are the only list of finished
jobs, so one that is deleted is made again. So is one that is cut short, or whose weights have been replaced.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from reelwright.batch.weight_marks import is_download, were_replaced
from reelwright.job.options import ResolvedJob
from reelwright.task import Task
from shared.files import stamp

Stamp = Callable[[Path], list[tuple[str, int, int]]]


class Video(NamedTuple):
    path: Path
    seed: int
    weights: object  # their marks, if the record has any


class FinishedVideos:
    """The videos in an output folder, by their marks. The folder is read when it is first needed."""

    def __init__(self, folder: Path, downloads: Path) -> None:
        self._folder = folder
        self._downloads = downloads
        self._taken: set[Path] = set()

    def take(self, task: Task, random_seed: bool) -> tuple[Video | None, list[str]]:
        """Returns a video of this task, or else None and notices that say why its videos do not count.

        Each is returned only once, so a job that is listed twice is made twice.
        """
        if not self._by_mark:
            return None, []
        notices = []
        for mark in (task.mark, mark_of(task.job, random_seed, self._downloads, _outside_stamp)):
            videos = self._by_mark.get(str(mark), [])
            for video in (video for video in videos if video.path not in self._taken):
                self._taken.add(video.path)
                if not (fault := _fault(video, task)):
                    return video, []
                notices.append(f'"{video.path.name}" {fault}, so the job is made again.')
        return None, notices

    def seeds(self, task: Task) -> set[int]:
        """The seeds with which this task has a video."""
        return {video.seed for video in self._by_mark.get(str(task.mark), []) if not _fault(video, task)}

    @cached_property
    def _by_mark(self) -> dict[str, list[Video]]:
        by_mark: dict[str, list[Video]] = defaultdict(list)
        with suppress(OSError):  # a bad folder is reported when the first job starts
            for path in sorted(self._folder.glob("[!.]*")):
                if path.suffix.lower() == ".mp4" or path.is_dir():
                    from reelwright.output import read_record  # PyAV would slow a dry run that has no videos to read

                    record = read_record(path) or {}
                    match record:
                        case {"mark": str(mark), "job": {"seed": int(seed)}}:
                            by_mark[mark].append(Video(path, seed, record.get("weights")))
        return by_mark


def _fault(video: Video, task: Task) -> str | None:
    """Why a video with the task's mark is not the task's video after all."""
    from reelwright.output.whole import is_whole

    if were_replaced(video.weights, task.weights):
        return "was made from other weights"
    if not is_whole(video.path, task.finishing.output.frames):
        return "is cut short"
    return None


def mark_of(job: ResolvedJob, random_seed: bool, downloads: Path, stamp_of: Stamp = stamp) -> str:
    """A hash that changes with any option or input file. Defaults are left out, so a new option keeps old marks."""

    def stamped(path: str) -> str:
        if is_download(Path(path), downloads):  # it may not have been made yet
            return path
        return "\n".join(f"{name} {size} {modified}" for name, size, modified in stamp_of(Path(path)))

    ignored = {"preset", "seed"} if random_seed else {"preset"}
    options = job.with_paths(stamped).model_dump(exclude=ignored, exclude_defaults=True)
    return hashlib.sha256(json.dumps(options, sort_keys=True).encode()).hexdigest()[:32]


def _outside_stamp(path: Path) -> list[tuple[str, int, int]]:
    """A path's own name, size and modification time, without looking inside a folder. For a file it equals `stamp`.

    Some videos' marks were hashed with this form, so `take` tries both.
    """
    stat = path.stat()
    return [(str(path), stat.st_size, stat.st_mtime_ns)]
