"""Runs a prepared batch, here or on Ray, and tells the terminal how far it is."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import groupby, islice
from typing import TYPE_CHECKING

from reelwright.batch.history import History
from reelwright.batch.prepare import BatchJob, in_running_order, with_video
from reelwright.batch.read import BatchItem
from reelwright.batch.seeds import UnfinishedSeeds
from reelwright.batch.totals import TimeLeft, clock_time
from reelwright.cli.progress import say, terminal_monitor
from reelwright.cli.ray_flags import run_on
from reelwright.job.options import Job
from reelwright.job.sweeps import in_words, labels_of
from reelwright.result import Result
from reelwright.runner import Pending, Runner
from shared.background import Background

if TYPE_CHECKING:
    from reelwright.cluster.batch import Cluster


class BatchRun:
    """A batch's jobs, and their results so far.

    The jobs run in waves: first those that need no other's video, then those that take one of the first, and so on.
    """

    def __init__(
        self,
        runner: "Runner | Cluster",
        jobs: Sequence[BatchJob],
        history: History,
        unfinished: UnfinishedSeeds | None,
        on_result: Callable[[Result], None],
    ) -> None:
        """`on_result` gets each result in turn, as soon as its video is whole. It may be called on another thread."""
        self.results: dict[BatchItem, Result] = {}
        self._runner = runner
        self._jobs = jobs
        self._history: History | None = history
        self._unfinished = unfinished
        self._on_result = on_result
        self._time_left = TimeLeft(jobs)

    def run(self) -> None:
        for _, wave in groupby(sorted(self._jobs, key=lambda job: job.entry.wave), key=lambda job: job.entry.wave):
            jobs = in_running_order(map(self._with_its_video, wave))
            if isinstance(self._runner, Runner):
                self._run_here(self._runner, jobs)
            else:
                self._run_on_ray(self._runner, jobs)

    def _with_its_video(self, job: BatchJob) -> BatchJob:
        if job.result or not job.entry.source:
            return job
        job = with_video(self._runner, job, self.results[job.entry.source])
        if job.result:
            say(f"Error: {job.result.error}")
        return job

    def _run_on_ray(self, cluster: "Cluster", jobs: Sequence[BatchJob]) -> None:
        numbered = enumerate(jobs, start=len(self.results) + 1)
        tasks = {number: job.task for number, job in numbered if job.task and not job.result}
        by_job = {id(job.task.job): job for job in jobs if job.task}  # a result holds its task's own job
        for job in jobs:
            if job.result:
                self._record(job, job.result)
        for result in run_on(cluster, tasks):
            self._record(by_job[id(result.job)], result)

    def _run_here(self, runner: Runner, jobs: Sequence[BatchJob]) -> None:
        """Starts each job as soon as the card is free. A thread waits for the last one's video, and reports it."""
        first_number = len(self.results) + 1
        with Background("reporter") as reporter:
            for index, job in enumerate(jobs):
                if job.result:
                    reporter.submit(partial(self._record, job, job.result))
                    continue
                following = islice(jobs, index + 1, None)
                later_jobs = (other.task.job for other in following if other.task and not other.result)
                pending = self._start(runner, job, first_number + index, later_jobs)
                reporter.submit(partial(self._end, job, pending))

    def _start(self, runner: Runner, job: BatchJob, number: int, later_jobs: Iterable[Job]) -> Pending:
        task = job.task
        assert task
        if len(self._jobs) > 1:
            say(self._heading(job, number))
        if task.has_drawn_seed:
            say(f"Seed {task.job.seed}")
            if self._unfinished:
                self._unfinished.keep(task)
        with terminal_monitor() as monitor:
            pending = runner.start_attempt(task, monitor, later_jobs=later_jobs)
        has_frames = "write" in monitor.seconds  # a job that failed sooner says nothing of the others' time
        self._time_left.finish(job.entry, monitor.seconds if has_frames else None)
        return pending

    def _end(self, job: BatchJob, pending: Pending) -> None:
        assert job.task
        result = pending()
        if result.error:
            say(f"Error: {result.error}")
        elif job.task.has_drawn_seed and self._unfinished:
            self._unfinished.forget(job.task)
        self._record(job, result)

    def _record(self, job: BatchJob, result: Result) -> None:
        self.results[job.entry] = result
        self._remember(job, result)
        self._on_result(result)

    def _heading(self, job: BatchJob, number: int) -> str:
        text = f"Job {number} of {len(self._jobs)}"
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
