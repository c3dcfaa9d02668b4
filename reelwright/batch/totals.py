"""Figures for a whole batch: what it downloads, how long it takes, and how much of that is left."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from math import ceil

from reelwright.batch.prepare import BatchJob
from reelwright.batch.read import BatchItem
from reelwright.task import Task
from shared.weights.hub import readable_size

_MOST_INVALID = 10  # that a summary names


def forecast(jobs: Sequence[BatchJob]) -> list[str]:
    """The lines that end a dry run: the invalid jobs, the download and the total time."""
    tasks = [job.task for job in jobs if job.task and not job.result]
    errors = list(dict.fromkeys(job.result.error for job in jobs if job.result and job.result.error))
    lines = [f"Invalid: {error}" for error in errors[:_MOST_INVALID]]
    if len(errors) > _MOST_INVALID:
        lines.append(f"Invalid: {len(errors) - _MOST_INVALID:,} more, which are listed at the start.")
    return [*lines, f"Download: {_download(tasks)}.", f"Total time: {_total_time(tasks)}."] if tasks else lines


def clock_time(seconds: float) -> str:
    return str(timedelta(seconds=ceil(seconds)))


class TimeLeft:
    """How long the rest of a batch will take: the plans' estimates, scaled by how long the finished jobs really took.

    If this machine lacks an estimate for some job, all are weighed by their pixels and steps instead.
    """

    def __init__(self, jobs: Sequence[BatchJob]) -> None:
        tasks = {job.entry: job.task for job in jobs if job.task and not job.result}
        estimates = {entry: seconds for entry, task in tasks.items() if (seconds := task.seconds())}
        self._is_in_seconds = len(estimates) == len(tasks)
        self._work = estimates if self._is_in_seconds else {entry: _work(task) for entry, task in tasks.items()}
        self._done: list[tuple[float, float]] = []  # each finished job's work and seconds

    def seconds(self) -> float | None:
        left = sum(self._work.values())
        if not self._done:
            return left if self._is_in_seconds else None
        typical = self._done[1:] or self._done  # the first job also loads the model
        return left * sum(seconds for _, seconds in typical) / sum(work for work, _ in typical)

    def finish(self, entry: BatchItem, stages: Mapping[str, float] | None) -> None:
        """Takes a job off what is left. `stages` are its seconds by stage, or None if it failed."""
        work = self._work.pop(entry, None)
        if work and stages:
            once_only = sum(stages.get(stage, 0) for stage in ("download", "trials", "import", "check"))
            self._done.append((work, stages["total"] - once_only))


def _work(task: Task) -> float:
    return task.job.width * task.job.height * task.finishing.source.frames * task.job.steps_run


def _download(tasks: Sequence[Task]) -> str:
    """The size of the missing files, each counted once."""
    models = {(task.model.identity, task.model.loras): task.model for task in tasks}
    sources = {source for model in models.values() for source in model.missing_sources()}
    sources.update(source for task in tasks for source in task.finishing.missing_sources())
    size = sum(source.bytes_to_fetch(tasks[0].model.downloads) for source in sources)
    return f"about {readable_size(size)}" if sources else "nothing"


def _total_time(tasks: Sequence[Task]) -> str:
    known = [seconds for task in tasks if (seconds := task.seconds()) is not None]
    if not known:
        return "not measured yet. Make one video first, or plan for a card with --card"
    text = f"about {clock_time(sum(known))} to denoise and decode on one device"
    if len(known) < len(tasks):
        text += f", without {len(tasks) - len(known):,} of the {len(tasks):,} jobs, which are not measured yet"
    return text
