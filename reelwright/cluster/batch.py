"""A batch on the crew: resolved here, where the user's files are, then planned and made on the workers."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from reelwright.catalogue.model import Model
from reelwright.cluster.orders import Contents, Packer, RemoteJob, inputs_of, write
from reelwright.cluster.pool import NEWS, Slot, WorkerPool, cause_of
from reelwright.job.name_template import output_name
from reelwright.job.options import Job, ResolvedJob
from reelwright.job.settings import Settings
from reelwright.output import check_writable, deliver
from reelwright.result import Result
from reelwright.runner import NO_PART_IN_A_PLAN, Task, checked
from shared.errors import UserError
from shared.folders import user_path
from shared.memo import recall
from shared.monitor import Monitor

TRIES = 3
_NEWS_EVERY = 1.0  # seconds


@dataclass(frozen=True, kw_only=True)
class RemoteTask(Task):
    """Its `notices` are those of the job alone: the worker that gets it plans again, and adds its own."""

    forecast: Result

    def planned(self) -> Result:
        return replace(self.forecast, job=self.job, notices=[*self.notices, *self.forecast.notices])


@dataclass
class _Ticket:
    number: int
    task: Task
    monitor: Monitor
    tries: int = 0
    stage: str = ""
    asked: Any = None  # the call for news that is under way


class Cluster:
    """Prepares jobs as a `Runner` does, and runs many at once."""

    def __init__(self, settings: Settings, crew: WorkerPool, say: Callable[[str], None]) -> None:
        self.settings, self._crew, self._say, self._packer = settings, crew, say, Packer()
        self._busy: dict[Slot, _Ticket] = {}

    def prepare(self, job: Job) -> Task:
        machine = self._crew.working[0].machine
        assert machine
        resolved, model, notices = checked(job, self.settings, machine.device)
        loras = {lora.path for lora in resolved.loras}
        key = resolved.with_paths(lambda path: path if path in loras else "-").model_dump_json(
            exclude=NO_PART_IN_A_PLAN
        )
        theirs, forecast = recall((self, key), lambda: self._plan(resolved, model))
        return RemoteTask(resolved, model, theirs.plan, notices, user_path(self.settings.output_dir), forecast=forecast)

    def run(self, tasks: Mapping[int, Task], show: Callable[[str], None]) -> Iterator[Result]:
        """Takes the tasks by number, and yields their results as they come. `show` gets what the workers are at."""
        waiting = deque(_Ticket(number, task, self._monitor(number)) for number, task in tasks.items())
        while (waiting or self._busy) and self._crew.admit_newcomers():
            if waiting and self._crew.pool.has_free():
                yield from self._submit(waiting.popleft())
                continue
            try:
                number, (result, contents) = self._crew.pool.get_next_unordered(timeout=_NEWS_EVERY)
            except RayError as error:
                yield from self._recover(error, waiting)
            except TimeoutError:
                self._gather_news()
            else:
                yield self._finish(number, result, contents)
            show(", ".join(f"job {one.number}: {one.stage or 'start'}" for one in self._busy.values()))
        for ticket in waiting:
            yield self._failed(ticket, "No worker is left. Run the batch again: finished videos are skipped.")

    def _plan(self, job: ResolvedJob, model: Model) -> tuple[Task, Result]:
        """Any worker may get the job, so it must suit each kind of card on each host."""
        order = self._packer.order(job, model, (lora.path for lora in job.loras))
        kinds = {(seat.node, seat.machine.name): seat for seat in self._crew.working if seat.machine}
        calls = {seat: seat.actor.plan.remote(order) for seat in kinds.values()}
        answers: list[tuple[Task, Result]] = []
        for seat, call in calls.items():
            try:
                answers.append(ray.get(call))
            except RayTaskError as error:
                raise UserError(f"{seat.name}: {cause_of(error)}") from error
            except RayError:  # it is replaced once the jobs run
                continue
        if not answers:
            raise UserError("The workers were lost while the jobs were planned. Run the batch again.")
        plans = {task.plan.machine.name: str(result.plan) for task, result in answers}
        notices = dict.fromkeys(notice for _, result in answers for notice in result.notices)
        task, result = answers[0]
        return task, replace(result, plan="\n".join(plans.values()), notices=list(notices))

    def _submit(self, ticket: _Ticket) -> Iterator[Result]:
        task = ticket.task
        try:
            check_writable(task.output_folder)
            order = self._packer.order(task.job, task.model, inputs_of(task.job), task.mark)
        except UserError as error:
            yield self._failed(ticket, str(error))
        else:
            self._crew.pool.submit(partial(self._hand_over, ticket), order)

    def _hand_over(self, ticket: _Ticket, actor: Any, order: RemoteJob) -> Any:
        seat = next(seat for seat in self._crew.working if seat.actor is actor)
        self._busy[seat], ticket.tries, ticket.stage, ticket.asked = ticket, ticket.tries + 1, "", None
        self._say(f"Job {ticket.number}: {seat.name}")
        for notice in ticket.task.notices:
            ticket.monitor.notice(notice)
        return actor.make.remote(ticket.number, order)

    def _gather_news(self) -> None:
        """Never waits for an answer, so a slow worker holds up no other."""
        for seat, ticket in self._busy.items():
            if ticket.asked and not ray.wait([ticket.asked], timeout=0)[0]:
                continue
            try:
                notices, ticket.stage = ray.get(ticket.asked) if ticket.asked else ([], "")
            except RayError:  # the job's own call reports it
                continue
            for notice in notices:
                ticket.monitor.notice(notice)
            ticket.asked = seat.actor.news.options(concurrency_group=NEWS).remote()

    def _recover(self, error: RayError, waiting: deque[_Ticket]) -> Iterator[Result]:
        seat = self._crew.lose(error)
        ticket = self._busy.pop(seat)
        if ticket.tries < TRIES:
            ticket.monitor.notice(f"{seat.name} was lost during try {ticket.tries} of {TRIES}, so the job runs again.")
            waiting.append(ticket)  # last, so that a faulty card cannot use up its tries at once
        else:
            yield self._failed(
                ticket,
                f"All {TRIES} workers that ran this job were lost. The last was {seat.name}: {cause_of(error)} "
                "If it ran out of memory, lower --ram or --ray-workers.",
            )
        self._crew.replace(seat, ticket.number)

    def _finish(self, number: int, result: Result, contents: Contents | None) -> Result:
        seat = next(seat for seat, ticket in self._busy.items() if ticket.number == number)
        ticket = self._busy.pop(seat)
        seat.strikes.clear()
        for notice in result.notices:
            ticket.monitor.notice(notice)
        if contents is None:
            return replace(self._failed(ticket, f"{seat.name}: {result.error}"), seconds=result.seconds)
        job, folder = ticket.task.job, ticket.task.output_folder
        try:
            output = deliver(partial(write, contents), folder, output_name(job), ".mp4" * (job.format == "mp4"))
        except UserError as error:
            return self._failed(ticket, str(error))
        return replace(result, job=job, output=output, notices=ticket.monitor.notices)

    def _failed(self, ticket: _Ticket, error: str) -> Result:
        self._say(f"Job {ticket.number}: Error: {error}")
        return Result("failed", ticket.task.job, notices=ticket.monitor.notices, error=error)

    def _monitor(self, number: int) -> Monitor:
        return Monitor(on_notice=lambda text: self._say(f"Job {number}: Notice: {text}"))
