"""Takes a job to a video file. The command line, the web page and Python all go through `Runner`.

Start reading here. A job is done in two calls:

1. `Runner.prepare` resolves and plans it. That loads no weights and imports no torch, so it is also the dry run.
2. `Runner.run` renders it (`render/pipeline.py`) into a file (`output/`).
"""

import logging
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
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
from reelwright.plan.unused import unused_notices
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
    from reelwright.render.facts import Facts
    from reelwright.render.model_cache import ModelCache
    from reelwright.render.sink import FrameSink
    from shared.media.video import WriteFrame

# Jobs that differ only in these options share a plan.
NO_PART_IN_A_PLAN = {"prompt", "negative_prompt", "seed", "name", "preset"}


@dataclass(frozen=True)
class Task:
    """A job that is valid and planned. No weights have been loaded for it."""

    job: ResolvedJob
    model: Model
    plan: Plan
    notices: list[str]
    output_folder: Path
    mark: str | None = None  # a hash of the job, saved in the video so that a batch can skip finished jobs
    weights: dict[str, str] = field(default_factory=dict)  # marks of the user's own weight files, saved with `mark`
    has_drawn_seed: bool = False  # set for the jobs of a batch

    def planned(self) -> Result:
        """The result of a dry run: the plan in words, and the notices, including one about any download."""
        notices = list(self.notices)
        if download := recall((self.model.identity, self.model.loras), self.model.download_notice):
            notices.append(download)
        plan = describe(self.plan).text()
        return Result("planned", self.job, attention=self.plan.attention, notices=notices, plan=plan)


class Runner:
    """Runs jobs on this machine, and keeps their models loaded from one to the next."""

    def __init__(self, settings: Settings | None = None) -> None:
        self.settings = settings or load_settings()
        self.machine = read_machine(self.settings)
        self._models: ModelCache | None = None

    def generate(self, job: Job, monitor: Monitor | None = None) -> Result:
        """Prepares a job and runs it."""
        return self.run(self.prepare(job), monitor or Monitor())

    def prepare(self, job: Job) -> Task:
        """Checks a job, fills in its defaults and plans it. Raises `UserError` if it cannot be done."""
        resolved, model, notices = checked(job, self.settings, self.machine.device)
        key = (resolved.model_dump_json(exclude=NO_PART_IN_A_PLAN), self.machine)
        plan = recall(key, lambda: make_plan(resolved, model, self.machine, read_measurements()))
        model = model.for_precision(plan.backends.precision)
        return Task(resolved, model, plan, [*notices, *plan.notices], user_path(self.settings.output_dir))

    def run(self, task: Task, monitor: Monitor, on_frame: "WriteFrame | None" = None) -> Result:
        """Renders a task and saves its video. `on_frame` sees each frame before it is compressed."""
        from reelwright.output import ClipWriter, clear_leftovers  # PyAV and NumPy would slow a dry run

        assert not self.machine.described, "a card that is not here can only be planned for"
        task = self._run_trials(task, monitor)
        for notice in task.notices:
            monitor.notice(notice)
        with monitor.timed("total"):
            clear_leftovers()
            extras = {"notice": task.model.definition.notice, "mark": task.mark, "weights": task.weights}
            with ClipWriter(task.job, task.output_folder, extras, on_frame) as clip:
                facts = self._render(task, monitor, clip)
        plan = replace(facts.plan, measurements=read_measurements())  # so that its estimate counts this job's time
        return Result(
            "done",
            task.job,
            output=clip.path,
            attention=facts.attention,
            notices=monitor.notices,
            seconds=monitor.seconds,
            peak_vram=facts.peak_vram,
            plan=describe(plan).text(),
            density=facts.density,
            skipped_steps=list(facts.skipped_steps),
        )

    def attempt(self, task: Task, monitor: Monitor, on_frame: "WriteFrame | None" = None) -> Result:
        """Like `run`, but returns a failed result instead of raising, so that a batch can go on."""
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

    def _run_trials(self, task: Task, monitor: Monitor) -> Task:
        """Runs the missing trials, and plans again if their results change the backends.

        A trial checks and times one kernel on this card, in a child process. Its result is kept on disk.
        """
        meanwhile = partial(_import_renderer, task.model)
        subjects = subjects_for(task.job, self.machine, read_measurements())
        for card in self.machine.ranks or [self.machine]:
            measure_missing(read_trials(card), subjects, monitor, meanwhile)
        measurements = read_measurements()
        if choose(task.job, self.machine, measurements) == task.plan.backends:
            return task
        plan = make_plan(task.job, task.model, self.machine, measurements)
        kept = [notice for notice in task.notices if notice not in task.plan.notices]
        model = task.model.for_precision(plan.backends.precision)
        return replace(task, model=model, plan=plan, notices=[*kept, *plan.notices])

    def _render(self, task: Task, monitor: Monitor, sink: "FrameSink") -> "Facts":
        """Downloads any missing weights, and runs the pipeline. Its imports are late because they load torch."""
        files = task.model.files(monitor)
        with attention_packages_hidden():
            from reelwright.render.model_cache import ModelCache
            from reelwright.render.pipeline import render

        if self._models is None:
            self._models = ModelCache(task.plan.machine.device)
        return render(task.job, task.model, files, task.plan, self._models, monitor, sink)


def checked(job: Job, settings: Settings, device: str) -> tuple[ResolvedJob, Model, list[str]]:
    """Resolves a job, with every check that needs no plan. Returns the job, its model, and notices for the user."""
    resolved, model, notices = resolve(job, settings, device, find_model)
    if resolved.name:
        output_name(resolved)  # a bad template must fail now, not after sampling
    return resolved, model, [*notices, *unused_notices(job, resolved, model)]


def generate(job: Job) -> Result:
    """Makes one video under the saved settings. Raises `UserError` for a job that cannot be done."""
    return Runner().generate(job)


def _import_renderer(model: Model) -> None:
    """Imports torch and the model's code. That takes seconds, so it is done while waiting for the trials."""
    with attention_packages_hidden():
        import_module("reelwright.render.pipeline")
    model.family.import_runtime()
