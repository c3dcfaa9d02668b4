"""The list of the jobs that have been made on this machine. It outlives their videos, and holds no prompts."""

import json
from collections import defaultdict
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from reelwright.batch.weight_marks import were_replaced
from reelwright.task import Task
from shared.files import stamp
from shared.folders import data_folder

VERSION = 1


class Made(NamedTuple):
    """One video that was made."""

    seed: int
    path: Path
    size: int  # bytes
    weights: object

    def is_still_in(self, folder: Path) -> bool:
        return self.path.parent == folder and _size(self.path) == self.size


class History:
    """`made.jsonl` in the data folder, with a line of JSON for each video. Damaged lines are passed over.

    With `counts_deleted`, every video in it counts as finished. Otherwise only one that is still in the output folder
    and has no record, by which the folder itself would show it.
    """

    def __init__(self, counts_deleted: bool = False) -> None:
        self._file = data_folder() / "made.jsonl"
        self._counts_deleted = counts_deleted
        self._taken: set[tuple[str | None, int, Path]] = set()

    def take(self, task: Task) -> Made | None:
        """A video of this task that counts as finished. Each is returned only once."""
        if not (self._counts_deleted or task.job.metadata == "none"):
            return None
        for made in sorted(self._free(task), key=lambda made: not made.is_still_in(task.output_folder)):
            if self._counts_deleted or made.is_still_in(task.output_folder):
                self._taken.add((task.mark, made.seed, made.path))
                return made
        return None

    def pass_over(self, task: Task, seed: int) -> None:
        """Keeps a video that was found in the output folder, perhaps renamed, from counting a second time."""
        if self._counts_deleted and (made := next((made for made in self._free(task) if made.seed == seed), None)):
            self._taken.add((task.mark, made.seed, made.path))

    def add(self, task: Task, video: Path) -> None:
        """Lists a video that has just been saved. Raises OSError if the list cannot be written."""
        line = {"mark": task.mark, "seed": task.job.seed, "path": str(video), "bytes": _size(video)}
        self._file.parent.mkdir(parents=True, exist_ok=True)
        with self._file.open("a", encoding="ascii") as file:  # the line break comes first, to end a line that was cut
            file.write("\n" + json.dumps({"version": VERSION, **line, "weights": task.weights}))

    def add_if_missing(self, task: Task, video: Path) -> None:
        """Lists a video that was found in the output folder, such as one from before there was a list."""
        if all(made.seed != task.job.seed for made in self._by_mark.get(task.mark, {}).values()):
            self.add(task, video)

    def _free(self, task: Task) -> list[Made]:
        return [
            made
            for made in self._by_mark.get(task.mark, {}).values()
            if (task.mark, made.seed, made.path) not in self._taken and not were_replaced(made.weights, task.weights)
        ]

    @cached_property
    def _by_mark(self) -> dict[str | None, dict[tuple[int, str], Made]]:
        by_mark: dict[str | None, dict[tuple[int, str], Made]] = defaultdict(dict)
        with suppress(OSError), self._file.open("rb") as lines:
            for line in lines:
                with suppress(ValueError):
                    match entry := json.loads(line):
                        case {
                            "version": 1,
                            "mark": str(mark),
                            "seed": int(seed),
                            "path": str(path),
                            "bytes": int(size),
                        }:
                            by_mark[mark][seed, path] = Made(seed, Path(path), size, entry.get("weights"))
        return by_mark


def _size(video: Path) -> int:
    """The bytes of a video or a folder of frames, or -1 if it is gone."""
    try:
        return sum(size for _, size, _ in stamp(video))
    except OSError:
        return -1
