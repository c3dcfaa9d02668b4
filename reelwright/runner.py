"""The one road from a job to a file, for the command line, the web page and Python alike."""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from reelwright.catalogue.model import Model, find_model
from reelwright.job.name_template import output_name
from reelwright.job.options import Job, ResolvedJob
from reelwright.job.settings import Settings, load_settings
from reelwright.plan.backends import choose, subjects_for
from reelwright.plan.describe import describe
from reelwright.plan.machine import read_machine
from reelwright.plan.planner import Plan, make_plan
from reelwright.plan.trials import read_trials
from reelwright.resolve.options import resolve
from reelwright.result import Result
from shared.attention.shield import attention_packages_hidden
from shared.errors import Cancelled, UserError
from shared.folders import user_path
from shared.measurements import read_measurements
from shared.memo import recall
from shared.monitor import Monitor
from shared.trial.run import measure_missing

if TYPE_CHECKING:
    import numpy as np

    from reelwright.render.engine import Engine

    OnFrame = Callable[[np.ndarray], None]

NO_PART_IN_A_PLAN = {"prompt", "negative_prompt", "seed", "name", "preset"}


@dataclass(frozen=True)
class Task:
    """A job that is valid and planned. No weight has been loaded for it."""

    job: ResolvedJob
    model: Model
    plan: Plan
    notices: list[str]
    output_folder: Path
    mark: str | None = None  # recorded in the video, for a batch to know its finished jobs by

    def planned(self) -> Result:
        download = recall((self.model.identity, self.model.loras), self.model.download_notice)
        notices = [notice for notice in (*self.notices, download) if notice]
        plan = describe(self.plan).text()
        return Result("planned", self.job, attention=self.plan.attention, notices=notices, plan=plan)


class Runner:
    """Keeps models loaded from one job to the next."""

    def __init__(self, settings: Settings | None = None) -> None:
        self.settings = settings or load_settings()
        self.machine = read_machine(self.settings)

    def prepare(self, job: Job) -> Task:
        resolved, model, notices = checked(job, self.settings, self.machine.device)
        key = resolved.model_dump_json(exclude=NO_PART_IN_A_PLAN), self.machine
        plan = recall(key, lambda: make_plan(resolved, model, self.machine, read_measurements()))
        model = model.for_precision(plan.backends.precision)
        return Task(resolved, model, plan, [*notices, *plan.notices], user_path(self.settings.output_dir))

    def run(self, task: Task, monitor: Monitor, on_frame: "OnFrame | None" = None) -> Result:
        from reelwright.output import check_writable, room_for, save  # PyAV and NumPy would slow a dry run

        assert not self.machine.described, "a card that is not here can only be planned for"
        task = self._tried(task, monitor)
        for notice in task.notices:
            monitor.notice(notice)
        with monitor.timed("total"):
            check_writable(task.output_folder)
            with room_for(task.job):
                files = task.model.files(monitor)
                rendering = self._engine.render(task.job, task.model, files, task.plan, monitor)
            frames = _watched(rendering.frames, on_frame) if on_frame else rendering.frames
            facts = {"attention": rendering.attention, "notice": task.model.definition.notice, "mark": task.mark}
            output = save(frames, task.job, task.output_folder, **facts)
            rendering.finish()
        return Result(
            "done",
            task.job,
            output,
            rendering.attention,
            monitor.notices,
            seconds=monitor.seconds,
            peak_vram=rendering.peak_vram(),
            plan=describe(replace(rendering.plan, measurements=read_measurements())).text(),  # with this job's time
            density=rendering.density,
            skipped_steps=rendering.skipped_steps,
        )

    def attempt(self, task: Task, monitor: Monitor, on_frame: "OnFrame | None" = None) -> Result:
        """Like `run`, but a fault gives a failed result, so that it need not cost the jobs that follow."""
        try:
            return self.run(task, monitor, on_frame)
        except Cancelled:
            raise
        except UserError as error:
            message = str(error)
        except Exception as error:
            logging.getLogger(__name__).exception("The job failed.")
            message = f"{type(error).__name__}: {error}"
        return Result("failed", task.job, notices=monitor.notices, error=message, seconds=monitor.seconds)

    def generate(self, job: Job, monitor: Monitor | None = None) -> Result:
        return self.run(self.prepare(job), monitor or Monitor())

    def _tried(self, task: Task, monitor: Monitor) -> Task:
        """Runs the trials that the plan only assumed, and plans again with what they found."""
        subjects = subjects_for(task.job, self.machine, read_measurements())
        for card in self.machine.ranks or [self.machine]:
            measure_missing(read_trials(card), subjects, monitor, lambda: self._engine)
        measurements = read_measurements()
        if choose(task.job, self.machine, measurements) == task.plan.backends:
            return task
        plan = make_plan(task.job, task.model, self.machine, measurements)
        kept = [notice for notice in task.notices if notice not in task.plan.notices]
        model = task.model.for_precision(plan.backends.precision)
        return replace(task, model=model, plan=plan, notices=[*kept, *plan.notices])

    @cached_property
    def _engine(self) -> "Engine":
        with attention_packages_hidden():
            from reelwright.render.engine import Engine

        return Engine()


def checked(job: Job, settings: Settings, device: str) -> tuple[ResolvedJob, Model, list[str]]:
    """All that can be settled before a plan."""
    resolved, model, notices = resolve(job, settings, device, partial(find_model, folders=settings.model_folders))
    if resolved.name:
        output_name(resolved)  # a bad template must fail now, not after sampling
    return resolved, model, notices


def _watched(frames: "Iterable[np.ndarray]", on_frame: "OnFrame") -> "Iterator[np.ndarray]":
    for frame in frames:
        on_frame(frame)
        yield frame


def generate(job: Job) -> Result:
    """Makes one video under the saved settings, and raises UserError for a job that cannot be done."""
    return Runner().generate(job)
