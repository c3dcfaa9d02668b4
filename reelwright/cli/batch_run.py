"""Runs a prepared batch, here or on Ray, and tells the terminal how far it is."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import TYPE_CHECKING

from reelwright.batch.history import History
from reelwright.batch.prepare import BatchJob, in_running_order, with_video
from reelwright.batch.read import BatchItem
from reelwright.batch.seeds import UnfinishedSeeds
from reelwright.batch.totals import TimeLeft, clock_time
from reelwright.cli.progress import say, terminal_monitor
from reelwright.cli.ray_flags import run_on
from reelwright.job.sweeps import in_words, labels_of
from reelwright.result import Result
from reelwright.runner import Runner

if TYPE_CHECKING:
    from reelwright.cluster.batch import Cluster


class BatchRun:
    """Iterating over it runs the jobs, and yields each one's result.

    The jobs run in waves: first those that need no other's video, then those that take one of the first, and so on.
    """

    def __init__(
        self, runner: "Runner | Cluster", jobs: Sequence[BatchJob], history: History, unfinished: UnfinishedSeeds | None
    ) -> None:
        self.results: dict[BatchItem, Result] = {}  # so far
        self._runner = runner
        self._jobs = jobs
        self._history: History | None = history
        self._unfinished = unfinished
        self._time_left = TimeLeft(jobs)

    def __iter__(self) -> Iterator[Result]:
        for _, wave in groupby(sorted(self._jobs, key=lambda job: job.entry.wave), key=lambda job: job.entry.wave):
            jobs = in_running_order(map(self._with_its_video, wave))
            for job, result in self._run(jobs):
                self.results[job.entry] = result
                self._time_left.finish(job.entry, result.seconds if result.status == "done" else None)
                self._remember(job, result)
                yield result

    def _with_its_video(self, job: BatchJob) -> BatchJob:
        if job.result or not job.entry.source:
            return job
        job = with_video(self._runner, job, self.results[job.entry.source])
        if job.result:
            say(f"Error: {job.result.error}")
        return job

    def _run(self, jobs: Sequence[BatchJob]) -> Iterator[tuple[BatchJob, Result]]:
        if isinstance(self._runner, Runner):
            for job in jobs:
                yield job, job.result or self._run_here(self._runner, job)
            return
        numbered = enumerate(jobs, start=len(self.results) + 1)
        tasks = {number: job.task for number, job in numbered if job.task and not job.result}
        by_job = {id(job.task.job): job for job in jobs if job.task}  # a result holds its task's own job
        yield from ((job, job.result) for job in jobs if job.result)
        for result in run_on(self._runner, tasks):
            yield by_job[id(result.job)], result

    def _run_here(self, runner: Runner, job: BatchJob) -> Result:
        task = job.task
        assert task
        if len(self._jobs) > 1:
            say(self._heading(job))
        if task.has_drawn_seed:
            say(f"Seed {task.job.seed}")
            if self._unfinished:
                self._unfinished.keep(task)
        with terminal_monitor() as monitor:
            result = runner.attempt(task, monitor)
        if result.error:
            say(f"Error: {result.error}")
        elif task.has_drawn_seed and self._unfinished:
            self._unfinished.forget(task)
        return result

    def _heading(self, job: BatchJob) -> str:
        text = f"Job {len(self.results) + 1} of {len(self._jobs)}"
        if job.entry.varies:
            text += f" ({in_words(labels_of(job.entry.varies))})"
        if (seconds := self._time_left.seconds()) is not None:
            text += f": about {clock_time(seconds)} left in all"
        return text

    def _remember(self, job: BatchJob, result: Result) -> None:
        """Adds a video to the history. A failure is told once, and stops no job."""
        if not (self._history and job.task and result.output):
            return
        try:
            (self._history.add if result.status == "done" else self._history.add_if_missing)(job.task, result.output)
        except OSError as error:
            say(f"Notice: The list of made jobs cannot be written ({error.strerror}), so --skip-made will miss these.")
            self._history = None
