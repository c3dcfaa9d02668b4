"""Takes a job to a video file. The command line, the web page and Python all go through `Runner`.

Start reading here. A job is done in two calls:

1. `Runner.prepare` resolves and plans it, as a `Task`. That loads no weights or torch, so it is also the dry run.
2. `Runner.run` renders it (`render/pipeline.py`) into a file (`output/`).

A job with shots, or with another delivered size or rate, is rendered into frames on disk (`render/shots.py`). Those
then pass through `finishing/` into the file.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from fractions import Fraction
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING

from models.family import Files
from reelwright.catalogue.model import Model, find_model
from reelwright.finishing.plan import Footage, plan_finishing, with_found_weights
from reelwright.job.name_template import output_name
from reelwright.job.options import Job, ResolvedJob
from reelwright.job.settings import Settings, load_settings
from reelwright.plan.backends import choose, subjects_for
from reelwright.plan.machine import read_machine
from reelwright.plan.planner import Plan, make_plan
from reelwright.plan.trials import read_trials
from reelwright.plan.unused import unused_notices
from reelwright.resolve.options import resolve
from reelwright.resolve.shots import Storyboard, storyboard_of
from reelwright.resolve.sound import resolve_sound
from reelwright.result import Result
from reelwright.task import Task
from shared.attention.shield import attention_packages_hidden
from shared.errors import Cancelled, UserError
from shared.folders import user_path
from shared.measurements import read_measurements
from shared.media.sound_track import Track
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
        sound, sound_notices = sound_of(resolved, model)
        task = self.plan(resolved, model, sound)
        return replace(task, notices=[*notices, *sound_notices, *task.notices])

    def plan(self, job: ResolvedJob, model: Model, sound: Track) -> Task:
        """Plans the shots and the finishing of a job that is checked."""
        board = storyboard_of(job, model)
        plans = self._plan_shots(board, model)
        sampled = Footage((job.width, job.height), Fraction(job.fps), board.frames)
        finishing = plan_finishing(
            job, sampled, job.delivered_size, job.output_rate, sound, self.machine, self.settings
        )
        notices = [*_notices_of(plans), *finishing.notices]
        model = model.for_precision(plans[0].backends.precision)
        return Task(job, model, plans[0], plans[1:], finishing, notices, user_path(self.settings.output_dir))

    def run(self, task: Task, monitor: Monitor, on_frame: "WriteFrame | None" = None) -> Result:
        """Renders a task and saves its video.

        `on_frame` sees each frame as it was sampled, before finishing and compression. With it, no shot is reused.
        """
        from reelwright.output import ClipWriter, clear_leftovers  # PyAV and NumPy would slow a dry run

        task = self._start(task, monitor)
        with monitor.timed("total"):
            clear_leftovers()
            task = _with_finishing_ready(task, monitor)
            frames, sound = task.finishing.output.frames, task.finishing.sound
            watch_writes = on_frame if task.is_direct else None
            with ClipWriter(task.job, task.output_folder, task.record_extras(), watch_writes, frames, sound) as clip:
                attention, facts = self._make(task, monitor, clip, on_frame)
        return task.done(clip.path, attention, facts, monitor)

    def stream(self, task: Task, monitor: Monitor, write: "WriteFrame") -> None:
        """Like `run`, but gives each delivered frame to `write`, and saves no video."""
        from reelwright.render.sink import CallbackSink  # NumPy would slow a dry run

        task = _with_finishing_ready(self._start(task, monitor), monitor)
        self._make(task, monitor, CallbackSink(write))

    def unload(self) -> None:
        """Frees the models that are loaded."""
        if self._models is not None:
            from shared.memory.device import release

            device = self._models.device
            self._models.evict_blocks()  # a failed job's traceback may still refer to the models
            self._models = None
            release(device)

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

    def _plan_shots(self, board: Storyboard, model: Model) -> tuple[Plan, ...]:
        def plan(job: ResolvedJob) -> Plan:
            key = (job.model_dump_json(exclude=NO_PART_IN_A_PLAN), self.machine)
            return recall(key, lambda: make_plan(job, model, self.machine, read_measurements()))

        plans = []
        for shot in board.shots:
            with shot.blamed():
                plans.append(plan(shot.job))
        return tuple(plans)

    def _start(self, task: Task, monitor: Monitor) -> Task:
        """Settles the task's plan, and gives its notices."""
        assert not self.machine.described, "a card that is not here can only be planned for"
        task = self._run_trials(task, monitor)
        for notice in task.notices:
            monitor.notice(notice)
        return task

    def _run_trials(self, task: Task, monitor: Monitor) -> Task:
        """Runs the missing trials, and plans again if their results change the backends.

        A trial checks and times one kernel on this card, in a child process. Its result is kept on disk.
        """
        board = task.storyboard
        meanwhile = partial(_import_renderer, task.model)
        for shot in board.shots:
            subjects = subjects_for(shot.job, self.machine, read_measurements())
            for card in self.machine.ranks or [self.machine]:
                measure_missing(read_trials(card), subjects, monitor, meanwhile)
        measurements = read_measurements()
        chosen = [choose(shot.job, self.machine, measurements) for shot in board.shots]
        if chosen == [plan.backends for plan in task.plans]:
            return task
        kept = [notice for notice in task.notices if notice not in _notices_of(task.plans)]
        task = task.with_plans(self._plan_shots(board, task.model))
        model = task.model.for_precision(task.plan.backends.precision)
        return replace(task, model=model, notices=[*kept, *_notices_of(task.plans)])

    def _make(
        self, task: Task, monitor: Monitor, sink: "FrameSink", on_frame: "WriteFrame | None" = None
    ) -> tuple[str, list["Facts"]]:
        """Samples and finishes a clip into a sink. Returns the attention that ran, and each rendered shot's facts."""
        from reelwright.finishing.stage import finisher
        from reelwright.render.shots import make_shots

        board = task.storyboard
        render_shot = partial(self._render, task, task.model.files(monitor))
        if task.is_direct:
            facts = render_shot(0, board.shots[0].job, monitor, sink)
            return facts.attention, [facts]
        made = make_shots(board, task.model, monitor, render_shot, mark=task.mark, reuse=on_frame is None)
        if self._models and task.finishing.uses_networks:
            self._models.evict_blocks()
        with _sampling_kept(task.job, monitor), finisher(task.finishing, monitor, on_frame) as tools:
            sink.start(made.attention)
            tools.write_all(made.frames(tools.finish), sink.write)
            sink.finish()
        return made.attention, made.facts

    def _render(
        self, task: Task, files: Files, index: int, job: ResolvedJob, monitor: Monitor, sink: "FrameSink"
    ) -> "Facts":
        """Runs the pipeline for the shot with this index. Its imports are late because they load torch."""
        with attention_packages_hidden():
            from reelwright.render.model_cache import ModelCache
            from reelwright.render.pipeline import render

        if self._models is None:
            self._models = ModelCache(self.machine.device)
        return render(job, task.model, files, task.plans[index], self._models, monitor, sink)


def checked(job: Job, settings: Settings, device: str) -> tuple[ResolvedJob, Model, list[str]]:
    """Resolves a job, and checks all but its sound and its plan. Returns the job, its model, and notices."""
    resolved, model, notices = resolve(job, settings, device, find_model)
    resolved = with_found_weights(resolved, settings)
    if resolved.name:
        output_name(resolved)  # a bad template must fail now, not after sampling
    return resolved, model, [*notices, *unused_notices(job, resolved, model)]


def sound_of(job: ResolvedJob, model: Model) -> tuple[Track, list[str]]:
    """The job's sound, checked, and notices."""
    return resolve_sound(job.audio, storyboard_of(job, model).own_sound(), job.format, bool(job.keep_source))


def generate(job: Job) -> Result:
    """Makes one video under the saved settings. Raises `UserError` for a job that cannot be done."""
    return Runner().generate(job)


def _import_renderer(model: Model) -> None:
    """Imports torch and the model's code. That takes seconds, so it is done while waiting for the trials."""
    with attention_packages_hidden():
        import_module("reelwright.render.pipeline")
    model.family.import_runtime()


def _notices_of(plans: Sequence[Plan]) -> list[str]:
    return list(dict.fromkeys(notice for plan in plans for notice in plan.notices))


def _with_finishing_ready(task: Task, monitor: Monitor) -> Task:
    from reelwright.finishing.stage import with_weights_ready

    return replace(task, finishing=with_weights_ready(task.finishing, monitor))


@contextmanager
def _sampling_kept(job: ResolvedJob, monitor: Monitor) -> Iterator[None]:
    """Tells the user, if the finishing fails, how to get the clip without sampling it again."""
    advice = f"The sampled frames are kept: the same job with --seed {job.seed} only finishes them, with any method."
    try:
        yield
    except Exception as error:
        monitor.notice(advice)
        error.add_note(advice)  # for a script, which sees no notices
        raise
