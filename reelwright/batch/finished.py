"""Recognises the jobs of a batch whose videos already exist.

Each video's record holds a mark: a hash of the job's options and input files. The videos are the only list of finished
jobs, so one that is deleted is made again.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from reelwright.job.options import ResolvedJob
from shared.files import stamp

Stamp = Callable[[Path], list[tuple[str, int, int]]]


class Video(NamedTuple):
    path: Path
    seed: int


class FinishedVideos:
    """The videos in an output folder, by their marks."""

    def __init__(self, folder: Path, downloads: Path) -> None:
        self._downloads = downloads
        self._by_mark: dict[str, list[Video]] = defaultdict(list)
        with suppress(OSError):  # a bad folder is reported when the first job starts
            for path in sorted(folder.glob("[!.]*")):
                if path.suffix.lower() == ".mp4" or path.is_dir():
                    self._add(path)

    def take(self, job: ResolvedJob, random_seed: bool) -> Video | None:
        """Returns a video of this job. Each is returned only once, so a job that is listed twice is made twice."""
        if not self._by_mark:
            return None
        for stamp_of in (stamp, _outside_stamp):
            if videos := self._by_mark.get(mark_of(job, random_seed, self._downloads, stamp_of)):
                return videos.pop(0)
        return None

    def _add(self, path: Path) -> None:
        from reelwright.output import read_record  # PyAV would slow a dry run that has no videos to read

        match read_record(path):
            case {"mark": str(mark), "job": {"seed": int(seed)}}:
                self._by_mark[mark].append(Video(path, seed))


def mark_of(job: ResolvedJob, random_seed: bool, downloads: Path, stamp_of: Stamp = stamp) -> str:
    """A hash that changes with any option or input file. Defaults are left out, so a new option keeps old marks."""

    def stamped(path: str) -> str:
        if Path(path).is_relative_to(downloads):  # a download, which may not have been made yet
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
