"""Prepares a batch: validates every job before the first runs, skips finished ones, and orders the rest."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Protocol

from reelwright.batch.finished import FinishedVideos, mark_of
from reelwright.batch.read import BatchItem
from reelwright.batch.seeds import UnfinishedSeeds
from reelwright.batch.weight_marks import weight_marks
from reelwright.job.files import asked_for
from reelwright.job.options import Job
from reelwright.job.settings import Settings
from reelwright.render.shot_store import seed_of_earlier_version
from reelwright.resolve.options import draws_seed
from reelwright.resolve.shots import storyboard_of
from reelwright.result import Result
from reelwright.task import Task
from shared.errors import UserError
from shared.folders import user_path


class Preparer(Protocol):
    """Anything that can validate and plan a job: a `Runner` or a `Cluster`."""

    settings: Settings

    def prepare(self, job: Job) -> Task: ...


def prepare_batch(
    runner: Preparer, entries: Sequence[BatchItem], again: bool = False, unfinished: UnfinishedSeeds | None = None
) -> list[Task | Result]:
    """Validates and plans each entry, in order.

    An entry becomes a task, a failed result, or a skipped result if its video exists and `again` is false.
    A job without a seed takes the one that it has in `unfinished`, if any, and so resumes. Or else it takes that of
    its saved shots.
    """
    finished = FinishedVideos(user_path(runner.settings.output_dir), runner.settings.downloads)
    items: list[Task | Result] = []
    sweep_seeds: dict[str, int] = {}  # by the sweep's label
    awaiting_seed: list[tuple[int, str]] = []  # the index in `items`, and the sweep's label
    reused: set[tuple[str, int]] = set()  # the marks that have taken the seed of saved shots, and that seed
    for entry in entries:
        try:
            if isinstance(entry.job, UserError):
                raise entry.job
            task = runner.prepare(entry.job)
        except UserError as error:
            message = f"{entry.label}: {error}" if entry.label else str(error)
            items.append(Result("failed", notices=entry.notices, error=message))
            continue
        random_seed = draws_seed(entry.job, task.model)
        mark = mark_of(task.job, random_seed, task.model.downloads)
        task = replace(task, mark=mark, weights=weight_marks(task.model), has_drawn_seed=random_seed)
        video, notices = (None, []) if again or entry.is_remake else finished.take(task, random_seed)
        seed = video.seed if video else None
        if unfinished and unfinished.has(mark):
            unfinished.drop(mark, finished.seeds(task))
            if not video and (seed := unfinished.take(mark)) is not None:
                notices.append(f"An earlier run of this job did not finish, so it keeps that run's seed, {seed}.")
        is_open = seed is None and random_seed and not again and "seed" not in asked_for(entry.job)
        if is_open and (seed := _seed_of_saved_shots(task)) is not None:
            if (mark, seed) in reused:  # a job that is listed twice is meant to give two videos
                seed = None
            else:
                reused.add((mark, seed))
                notices.append(f"An earlier job had the same first shot, so this one keeps its seed, {seed}.")
        if seed is not None:
            task = _with_seed(task, seed)
        if random_seed and entry.in_sweep:
            if seed is None:
                awaiting_seed.append((len(items), entry.label))
            else:
                sweep_seeds[entry.label] = seed
        if video:
            items.append(Result("skipped", task.job, video.path))
        else:
            items.append(replace(task, notices=[*entry.notices, *task.notices, *notices]))
    for index, sweep in awaiting_seed:
        items[index] = _with_sweep_seed(items[index], sweep, sweep_seeds)
    return items


def in_running_order(items: Iterable[Task | Result]) -> list[Task | Result]:
    """Groups the tasks by model and precision, so that weights load once. Otherwise the order is kept.

    A result, which needs no running, stays behind the task that came before it.
    """
    by_model: dict[object, dict[object, list[Task | Result]]] = defaultdict(lambda: defaultdict(list))
    ordered: list[Task | Result] = []
    group = ordered  # results that precede the first task stay at the front
    for item in items:
        if isinstance(item, Task):
            group = by_model[item.model.id][item.plan.backends.precision]
        group.append(item)
    for by_precision in by_model.values():
        for group in by_precision.values():
            ordered += group
    return ordered


def _seed_of_saved_shots(task: Task) -> int | None:
    """The seed with which an earlier version of a job made its shots, so that the unchanged ones are reused."""
    if not task.job.shots:
        return None
    return seed_of_earlier_version(storyboard_of(task.job, task.model).shots[0].job, task.model, str(task.mark))


def _with_sweep_seed(task: Task | Result, sweep: str, seeds: dict[str, int]) -> Task:
    """Gives the task the seed that its whole sweep shares, so that the videos differ only in the swept options.

    `seeds` starts with those of the sweep's finished and unfinished videos, so a rerun keeps the seed.
    """
    assert isinstance(task, Task)
    return _with_seed(task, seeds.setdefault(sweep, task.job.seed))


def _with_seed(task: Task, seed: int) -> Task:
    return replace(task, job=task.job.model_copy(update={"seed": seed}))
