"""Runs a batch on Ray. Jobs are resolved here, where the user's files are, then planned and made on the workers."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from reelwright.catalogue.model import Model
from reelwright.cluster.pool import STATUS_GROUP, Slot, WorkerPool, cause_of
from reelwright.cluster.transfer import Contents, JobPacker, RemoteJob, inputs_of, planning_inputs_of, write
from reelwright.job.name_template import output_name
from reelwright.job.options import Job, ResolvedJob
from reelwright.job.settings import Settings
from reelwright.output import check_writable, save
from reelwright.result import Result
from reelwright.runner import NO_PART_IN_A_PLAN, checked, sound_of
from reelwright.task import Task
from shared.errors import UserError
from shared.folders import user_path
from shared.memo import recall
from shared.monitor import Monitor

TRIES = 3
_STATUS_EVERY = 1.0  # seconds


@dataclass(frozen=True, kw_only=True)
class RemoteTask(Task):
    """A task for a worker. Its `notices` lack those of the plan, since the worker plans again and adds its own."""

    forecast: Result  # the workers' dry run

    def planned(self) -> Result:
        return replace(self.forecast, job=self.job, notices=[*self.notices, *self.forecast.notices])


@dataclass
class _JobState:
    """A job that is waiting or running."""

    number: int
    task: Task
    monitor: Monitor
    tries: int = 0
    stage: str = ""
    status_call: Any = None  # the pending call of the worker's `status`


class Cluster:
    """Prepares jobs as a `Runner` does, and runs many at once."""

    def __init__(self, settings: Settings, pool: WorkerPool, say: Callable[[str], None]) -> None:
        self.settings = settings
        self._pool = pool
        self._say = say
        self._packer = JobPacker()
        self._busy: dict[Slot, _JobState] = {}

    def prepare(self, job: Job) -> Task:
        """Validates the job here, and has the workers plan it."""
        machine = self._pool.working[0].machine
        assert machine
        resolved, model, notices = checked(job, self.settings, machine.device)
        sound, sound_notices = sound_of(resolved, model)
        planned_from = planning_inputs_of(resolved)
        # Jobs that differ only in their other files have the same plan.
        without_media = resolved.with_paths(lambda path: path if path in planned_from else "-")
        key = without_media.model_dump_json(exclude=NO_PART_IN_A_PLAN)
        planned, forecast = recall((self, key), lambda: self._plan(resolved, model))
        folder = user_path(self.settings.output_dir)
        notices = [*notices, *sound_notices]
        finishing = replace(planned.finishing, sound=sound)  # the workers plan without the sound's files
        forecast = replace(forecast, plan="\n".join([str(forecast.plan), *finishing.describe_sound()]))
        return RemoteTask(
            resolved, model, planned.plan, planned.later_plans, finishing, notices, folder, forecast=forecast
        )

    def run(self, tasks: Mapping[int, Task], show: Callable[[str], None]) -> Iterator[Result]:
        """Runs the tasks, given by job number, and yields results as they finish. `show` gets a line of progress."""
        waiting = deque(_JobState(number, task, self._monitor(number)) for number, task in tasks.items())
        while (waiting or self._busy) and self._pool.add_started_workers():
            if waiting and self._pool.actors.has_free():
                yield from self._submit(waiting.popleft())
                continue
            try:
                number, (result, contents) = self._pool.actors.get_next_unordered(timeout=_STATUS_EVERY)
            except RayError as error:
                yield from self._recover(error, waiting)
            except TimeoutError:
                self._poll_status()
            else:
                yield self._finish(number, result, contents)
            show(", ".join(f"job {one.number}: {one.stage or 'start'}" for one in self._busy.values()))
        for state in waiting:
            yield self._failed(state, "No worker is left. Run the batch again: finished videos are skipped.")

    def _plan(self, job: ResolvedJob, model: Model) -> tuple[Task, Result]:
        """Plans the job on each kind of card on each host, since any worker may get it."""
        remote_job = self._packer.pack(job, model, planning_inputs_of(job))
        kinds = {(slot.node, slot.machine.name): slot for slot in self._pool.working if slot.machine}
        calls = {slot: slot.actor.plan.remote(remote_job) for slot in kinds.values()}
        answers: list[tuple[Task, Result]] = []
        for slot, call in calls.items():
            try:
                answers.append(ray.get(call))
            except RayTaskError as error:
                raise UserError(f"{slot.name}: {cause_of(error)}") from error
            except RayError:  # it is replaced once the jobs run
                continue
        if not answers:
            raise UserError("The workers were lost while the jobs were planned. Run the batch again.")
        plans = {task.plan.machine.name: str(result.plan) for task, result in answers}
        notices = dict.fromkeys(notice for _, result in answers for notice in result.notices)
        task, result = answers[0]
        return task, replace(result, plan="\n".join(plans.values()), notices=list(notices))

    def _submit(self, state: _JobState) -> Iterator[Result]:
        """Sends a job to a free worker. Yields a result only if that fails."""
        task = state.task
        try:
            check_writable(task.output_folder)
            remote_job = self._packer.pack(task.job, task.model, inputs_of(task.job))
        except UserError as error:
            yield self._failed(state, str(error))
        else:
            remote_job = replace(remote_job, mark=task.mark, weights=task.weights)
            self._pool.actors.submit(partial(self._hand_over, state), remote_job)

    def _hand_over(self, state: _JobState, actor: Any, remote_job: RemoteJob) -> Any:
        """Starts the job on the actor that the pool chose, and records which that is."""
        slot = next(slot for slot in self._pool.working if slot.actor is actor)
        self._busy[slot] = state
        state.tries += 1
        state.stage = ""
        state.status_call = None
        self._say(f"Job {state.number}: {slot.name}")
        if state.task.has_drawn_seed:
            self._say(f"Job {state.number}: Seed {state.task.job.seed}")
        for notice in state.task.notices:
            state.monitor.notice(notice)
        return actor.make.remote(state.number, remote_job)

    def _poll_status(self) -> None:
        """Collects each worker's notices and stage. It never waits, so a slow worker holds up no other."""
        for slot, state in self._busy.items():
            if state.status_call and not ray.wait([state.status_call], timeout=0)[0]:
                continue
            try:
                notices, state.stage = ray.get(state.status_call) if state.status_call else ([], "")
            except RayError:  # the job's own call reports it
                continue
            for notice in notices:
                state.monitor.notice(notice)
            state.status_call = slot.actor.status.options(concurrency_group=STATUS_GROUP).remote()

    def _recover(self, error: RayError, waiting: deque[_JobState]) -> Iterator[Result]:
        """Replaces a worker that was lost, and requeues its job. After the last try, yields its failure."""
        slot = self._pool.remove_failed(error)
        state = self._busy.pop(slot)
        if state.tries < TRIES:
            state.monitor.notice(f"{slot.name} was lost during try {state.tries} of {TRIES}, so the job runs again.")
            waiting.append(state)  # at the back, so that one faulty GPU cannot use up all the job's tries
        else:
            yield self._failed(
                state,
                f"All {TRIES} workers that ran this job were lost. The last was {slot.name}: {cause_of(error)} "
                "If it ran out of memory, lower --ram or --ray-workers.",
            )
        self._pool.replace(slot, state.number)

    def _finish(self, number: int, result: Result, contents: Contents | None) -> Result:
        """Saves the video that a worker returned, and gives the job's final result."""
        slot = next(slot for slot, state in self._busy.items() if state.number == number)
        state = self._busy.pop(slot)
        slot.crashed_jobs.clear()
        for notice in result.notices:
            state.monitor.notice(notice)
        if contents is None:
            return replace(self._failed(state, f"{slot.name}: {result.error}"), seconds=result.seconds)
        job = state.task.job
        suffix = ".mp4" if job.format == "mp4" else ""
        try:
            output = save(partial(write, contents), state.task.output_folder, output_name(job), suffix)
        except UserError as error:
            return self._failed(state, str(error))
        return replace(result, job=job, output=output, notices=state.monitor.notices)

    def _failed(self, state: _JobState, error: str) -> Result:
        self._say(f"Job {state.number}: Error: {error}")
        return Result("failed", state.task.job, notices=state.monitor.notices, error=error)

    def _monitor(self, number: int) -> Monitor:
        return Monitor(on_notice=lambda text: self._say(f"Job {number}: Notice: {text}"))
