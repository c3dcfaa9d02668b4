"""Many jobs: all validated before the first runs, none made twice, and in an order that keeps models loaded."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from reelwright.batch.read import BatchItem
from reelwright.catalogue.weight_sources import models_folder
from reelwright.job.files import read_preset
from reelwright.job.options import Job, ResolvedJob
from reelwright.job.settings import Settings
from reelwright.result import Result
from reelwright.runner import Task
from shared.errors import UserError
from shared.folders import user_path


class Preparer(Protocol):
    """A runner, or a cluster."""

    settings: Settings

    def prepare(self, job: Job) -> Task: ...


def prepare_batch(runner: Preparer, entries: Sequence[BatchItem], again: bool = False) -> list[Task | Result]:
    """In the entries' order: a task, or the result of a job that is invalid or, unless `again`, already done."""
    finished = {} if again else _finished(user_path(runner.settings.output_dir))
    items: list[Task | Result] = []
    seeds: dict[str, int] = {}  # by sweep
    drawn: list[tuple[int, str]] = []
    for entry in entries:
        try:
            if isinstance(entry.job, UserError):
                raise entry.job
            task = runner.prepare(entry.job)
        except UserError as error:
            message = f"{entry.label}: {error}" if entry.label else str(error)
            items.append(Result("failed", notices=entry.notices, error=message))
            continue
        is_drawn = entry.job.seed is None and not (
            entry.job.preset and read_preset(entry.job.preset)[0].seed is not None
        )
        task = replace(task, notices=[*entry.notices, *task.notices], mark=_mark(task.job, is_drawn))
        if not entry.is_remake and (videos := finished.get(str(task.mark))):
            path, seed = videos.pop(0)  # so that a job given twice is made twice
            items.append(Result("skipped", task.job.model_copy(update={"seed": seed}), path))
            seeds |= {entry.label: seed} if is_drawn else {}
        else:
            drawn += [(len(items), entry.label)] * (is_drawn and entry.in_sweep)
            items.append(task)
    for index, sweep in drawn:
        items[index] = _with_sweeps_seed(items[index], sweep, seeds)
    return items


def in_running_order(items: Iterable[Task | Result]) -> list[Task | Result]:
    """Jobs that share weights come together, and otherwise keep their order."""
    models: dict[object, dict[object, list[Task | Result]]] = defaultdict(lambda: defaultdict(list))
    group: list[Task | Result] = []
    leading = group
    for item in items:
        if isinstance(item, Task):
            group = models[item.model.id][item.plan.backends.precision]
        group.append(item)
    return leading + [item for groups in models.values() for group in groups.values() for item in group]


def _with_sweeps_seed(task: Task | Result, sweep: str, seeds: dict[str, int]) -> Task:
    """The videos of a sweep differ only in what is swept, even if some were made on an earlier run."""
    assert isinstance(task, Task)
    return replace(task, job=task.job.model_copy(update={"seed": seeds.setdefault(sweep, task.job.seed)}))


def _mark(job: ResolvedJob, is_seed_drawn: bool) -> str:
    """Changes with any option or input file. Defaults are left out, so that a new option keeps old marks."""

    def with_identity(path: str) -> str:
        if Path(path).is_relative_to(models_folder()):  # a download, which the first run may yet have to make
            return path
        stat = Path(path).stat()
        return f"{path} {stat.st_size} {stat.st_mtime_ns}"

    left_out = {"preset", "seed"} if is_seed_drawn else {"preset"}
    options = job.with_paths(with_identity).model_dump(exclude=left_out, exclude_defaults=True)
    return hashlib.sha256(json.dumps(options, sort_keys=True).encode()).hexdigest()[:32]


def _finished(folder: Path) -> dict[str, list[tuple[Path, int]]]:
    """By mark, the videos and their seeds. They are the only record, so a deleted one is made again."""
    videos = defaultdict(list)
    with suppress(OSError):  # a bad folder is reported when the first job starts
        for path in sorted(folder.glob("[!.]*")):
            if path.suffix.lower() == ".mp4" or path.is_dir():
                from reelwright.output import read_record  # PyAV would slow a dry run that has no videos to read

                match read_record(path):
                    case {"mark": str(mark), "job": {"seed": int(seed)}}:
                        videos[mark].append((path, seed))
    return videos
