"""Prepares a batch: validates every job before the first runs, skips finished ones, and orders the rest."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Protocol

from reelwright.batch.chains import with_source
from reelwright.batch.finished import FinishedVideos, mark_of
from reelwright.batch.history import History
from reelwright.batch.read import BatchItem
from reelwright.batch.seeds import UnfinishedSeeds
from reelwright.batch.stand_ins import StandIns
from reelwright.batch.weight_marks import weight_marks
from reelwright.job.files import asked_for
from reelwright.job.name_template import naming
from reelwright.job.options import Job
from reelwright.job.settings import Settings
from reelwright.job.sweeps import labels_of
from reelwright.job.wildcards import prompts_in, without_prompts
from reelwright.render.shot_store import seed_of_earlier_version
from reelwright.resolve.options import draws_seed
from reelwright.result import Result
from reelwright.task import Task
from shared.errors import UserError
from shared.files import stamp
from shared.folders import user_path


class Preparer(Protocol):
    """Anything that can validate and plan a job: a `Runner` or a `Cluster`."""

    settings: Settings

    def prepare(self, job: Job) -> Task: ...


@dataclass(frozen=True)
class BatchJob:
    """A job of a batch, once it is prepared. It is to be run unless it has a result already."""

    entry: BatchItem
    task: Task | None  # None if it is invalid
    result: Result | None = None  # if it is invalid or skipped


def prepare_batch(
    runner: Preparer,
    entries: Sequence[BatchItem],
    stand_ins: StandIns,
    history: History,
    again: bool = False,
    unfinished: UnfinishedSeeds | None = None,
) -> list[BatchJob]:
    """Validates and plans each entry, and returns them in the same order.

    An entry is skipped if its video exists, or counts in `history`, and `again` is false. A job without a seed takes
    the one that it has in `unfinished`, if any, and so resumes. Or else it takes that of its saved shots.
    """
    preparation = _Preparation(runner, stand_ins, history, again, unfinished)
    for _, wave in groupby(sorted(entries, key=lambda entry: entry.wave), key=lambda entry: entry.wave):
        preparation.add(wave)
    return [preparation.jobs[entry] for entry in entries]


def with_video(runner: Preparer, job: BatchJob, earlier: Result) -> BatchJob:
    """A job that was planned with a stand-in, planned again with the video that the earlier job has now given."""
    entry, task = job.entry, job.task
    assert task and isinstance(entry.job, Job)
    try:
        if earlier.status == "failed":
            raise UserError("The job whose video it takes has failed.")
        if not earlier.output:
            raise UserError("The video that it takes was made before, but is gone. Run without --skip-made.")
        task = _prepared_again(runner, with_source(entry.job, earlier.output), task, task.job.seed)
    except UserError as error:
        return _invalid(entry, error)
    return _to_run(entry, task, [])


def in_running_order(jobs: Iterable[BatchJob]) -> list[BatchJob]:
    """Groups the jobs by model and precision, so that weights load once. Otherwise the order is kept.

    One that needs no running stays behind the job that came before it.
    """
    by_model: dict[object, dict[object, list[BatchJob]]] = defaultdict(lambda: defaultdict(list))
    ordered: list[BatchJob] = []
    group = ordered  # results that precede the first task stay at the front
    for job in jobs:
        if job.task and not job.result:
            group = by_model[job.task.model.id][job.task.plan.backends.precision]
        group.append(job)
    for by_precision in by_model.values():
        for group in by_precision.values():
            ordered += group
    return ordered


class _Preparation:
    """Turns entries into jobs, and keeps what one job's seed depends on in another's."""

    def __init__(
        self, runner: Preparer, stand_ins: StandIns, history: History, again: bool, unfinished: UnfinishedSeeds | None
    ) -> None:
        self.jobs: dict[BatchItem, BatchJob] = {}
        self._runner = runner
        self._stand_ins = stand_ins
        self._history = history
        self._again = again
        self._unfinished = unfinished
        self._finished = FinishedVideos(user_path(runner.settings.output_dir), runner.settings.downloads)
        self._sweep_seeds: dict[object, int] = {}
        self._reused: set[tuple[str | None, int]] = set()  # the marks that took the seed of saved shots, and that seed

    def add(self, entries: Iterable[BatchItem]) -> None:
        """Prepares entries that take no video from each other.

        A sweep's jobs share one seed, so that the videos differ only in the swept options. That of its finished and
        unfinished videos comes first, so a rerun keeps the seed.
        """
        without_seed = []
        for entry in entries:
            try:
                task = self._marked(entry)
                seed, skipped, notices = self._earlier_run(entry, task)
                if seed is None:
                    without_seed.append((entry, task, notices))
                    continue
                if task.has_drawn_seed:
                    self._sweep_seeds[entry.seed_group] = seed
                self._settle(entry, task, seed, skipped, notices)
            except UserError as error:
                self.jobs[entry] = _invalid(entry, error)
        for entry, task, notices in without_seed:
            seed = task.job.seed
            if task.has_drawn_seed and entry.seed_group:
                seed = self._sweep_seeds.setdefault(entry.seed_group, seed)
            try:
                self._settle(entry, task, seed, None, notices)
            except UserError as error:
                self.jobs[entry] = _invalid(entry, error)

    def _job_of(self, entry: BatchItem) -> Job:
        if isinstance(entry.job, UserError):
            raise entry.job
        if not entry.source:
            return entry.job
        if not (earlier := self.jobs[entry.source].task):
            raise UserError("The job whose video it takes is invalid.")
        return with_source(entry.job, self._stand_ins.of(earlier))

    def _marked(self, entry: BatchItem) -> Task:
        """The entry's task, with the mark by which a later run recognises its video."""
        job = self._job_of(entry)
        task = self._runner.prepare(job)
        is_drawn = draws_seed(job, task.model)
        marked = task.job
        if is_drawn and (asked := asked_for(job)).get("wildcards"):  # the drawn prompts change with the seed
            marked = without_prompts(marked).model_copy(update={"prompt": repr(prompts_in(asked))})
        mark = mark_of(
            marked, is_drawn, task.model.downloads, lambda path: [*self._stand_ins.stamp(path)] or stamp(path)
        )
        if is_drawn and entry.repetition > 1:  # or a rerun could pair a sweep's videos with the wrong seeds
            mark = hashlib.sha256(f"{mark} {entry.repetition}".encode()).hexdigest()[: len(mark)]
        return replace(task, mark=mark, weights=weight_marks(task.model), has_drawn_seed=is_drawn)

    def _earlier_run(self, entry: BatchItem, task: Task) -> tuple[int | None, Result | None, list[str]]:
        """What earlier runs have left of a task: its seed, the result to skip it with, and notices."""
        mark = str(task.mark)
        unfinished = self._unfinished if self._unfinished and self._unfinished.has(mark) else None
        if unfinished:
            unfinished.drop(mark, self._finished.seeds(task))
        notices: list[str] = []
        if not (self._again or entry.is_remake):
            video, notices = self._finished.take(task, task.has_drawn_seed)
            if video:
                self._history.pass_over(task, video.seed)
                return video.seed, Result("skipped", output=video.path), []
            if not notices and (made := self._history.take(task)):
                if made.is_still_in(made.path.parent):
                    return made.seed, Result("skipped", output=made.path), []
                return made.seed, Result("skipped", notices=[f'It was made before, as "{made.path.name}".']), []
        if unfinished and (seed := unfinished.take(mark)) is not None:
            notice = f"An earlier run of this job did not finish, so it keeps that run's seed, {seed}."
            return seed, None, [*notices, notice]
        if (seed := self._seed_of_saved_shots(entry, task)) is not None:
            return (
                seed,
                None,
                [*notices, f"An earlier job had the same first shot, so this one keeps its seed, {seed}."],
            )
        return None, None, notices

    def _seed_of_saved_shots(self, entry: BatchItem, task: Task) -> int | None:
        """The seed with which an earlier version of a job made its shots, so that the unchanged ones are reused."""
        if self._again or not (task.job.shots and task.has_drawn_seed) or "seed" in asked_for(self._job_of(entry)):
            return None
        seed = seed_of_earlier_version(task.storyboard.shots[0].job, task.model, str(task.mark))
        if seed is None or (task.mark, seed) in self._reused:  # a job that is listed twice is meant to give two videos
            return None
        self._reused.add((task.mark, seed))
        return seed

    def _settle(self, entry: BatchItem, task: Task, seed: int, skipped: Result | None, notices: list[str]) -> None:
        if seed != task.job.seed:
            task = _prepared_again(self._runner, self._job_of(entry), task, seed)
        job = _to_run(entry, task, notices)
        if skipped and job.task:
            job = replace(job, result=replace(skipped, job=self._stand_ins.hidden_in(job.task.job)))
        self.jobs[entry] = job


def _prepared_again(runner: Preparer, job: Job, task: Task, seed: int) -> Task:
    """A task with this seed, from which its wildcards are drawn, and with the marks of the earlier `task`."""
    again = runner.prepare(job.model_copy(update={"seed": seed}))
    return replace(again, mark=task.mark, weights=task.weights, has_drawn_seed=task.has_drawn_seed)


def _to_run(entry: BatchItem, task: Task, notices: list[str]) -> BatchJob:
    """The job, with a name that shows what varies. That is no part of its mark."""
    shown = {key: value for key, value in entry.varies.items() if not (task.job.name and key in entry.own_sweep)}
    job = task.job.model_copy(update={"name": naming(task.job.name, labels_of(shown))})
    return BatchJob(entry, replace(task, job=job, notices=[*entry.notices, *task.notices, *notices]))


def _invalid(entry: BatchItem, error: UserError) -> BatchJob:
    message = f"{entry.label}: {error}" if entry.label else str(error)
    return BatchJob(entry, None, Result("failed", notices=entry.notices, error=message))
