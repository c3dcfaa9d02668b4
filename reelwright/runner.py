"""Takes a job to a video file. The command line, the web page and Python all go through `Runner`.

Start reading here. A job is done in two calls:

1. `Runner.prepare` resolves and plans it, as a `Task`. That loads no weights or torch, so it is also the dry run.
2. `Runner.run` renders it (`render/pipeline.py`) into a file (`output/`).

A job with shots, or with another delivered size or rate, is rendered into frames on disk (`render/shots.py`). Those
then pass through `finishing/` into the file.

A batch or a queue calls `Runner.start` in place of `run`, and so begins the next job while a video is still written.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from fractions import Fraction
from functools import partial
from itertools import chain, islice
from typing import TYPE_CHECKING

from models.family import Files
from reelwright.catalogue.model import Model, find_model
from reelwright.finishing.plan import Footage, plan_finishing, with_found_weights
from reelwright.job.name_template import output_name
from reelwright.job.options import Job, ResolvedJob
from reelwright.job.settings import Settings, load_settings
from reelwright.job.wildcards import prompts_in
from reelwright.plan.backends import choose, subjects_for
from reelwright.plan.machine import read_machine
from reelwright.plan.planner import Plan, make_plan
from reelwright.plan.trials import read_trials
from reelwright.plan.unused import unused_notices
from reelwright.render.imports import import_libraries, import_pipeline
from reelwright.resolve.options import resolve
from reelwright.resolve.shots import Storyboard, storyboard_of
from reelwright.resolve.sound import resolve_sound
from reelwright.result import Result
from reelwright.task import Task
from shared.errors import Cancelled, UserError
from shared.folders import user_path
from shared.measurements import read_measurements
from shared.media.sound_track import Track
from shared.memo import recall
from shared.memory.plan import PROCESS_RAM
from shared.memory.read_ahead import reading_ahead
from shared.monitor import TOTAL, Monitor
from shared.trial.run import measure_missing
from shared.weights.header import weight_files

if TYPE_CHECKING:
    from reelwright.output import WriteBehind
    from reelwright.render.facts import Facts
    from reelwright.render.model_cache import ModelCache
    from reelwright.render.sink import FrameSink
    from shared.media.video import WriteFrame

# Jobs that differ only in these options share a plan.
NO_PART_IN_A_PLAN = {"prompt", "negative_prompt", "seed", "name", "preset"}
LOOK_AHEAD = 32  # how many later jobs are searched for prompts to encode with a job's own

Pending = Callable[[], Result]  # waits until a job's video is saved, and gives its result


class Runner:
    """Runs jobs on this machine, and keeps their models loaded from one to the next."""

    def __init__(self, settings: Settings | None = None) -> None:
        self.settings = settings or load_settings()
        self.machine = read_machine(self.settings)
        self._models: ModelCache | None = None
        self._last_job: ResolvedJob | None = None
        self._last_clip: WriteBehind | None = None  # it may still be being written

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
        return self.start(task, monitor, on_frame)()

    def start(
        self, task: Task, monitor: Monitor, on_frame: "WriteFrame | None" = None, later_jobs: Iterable[Job] = ()
    ) -> Pending:
        """Like `run`, but returns as soon as the card is free for another job. Any thread may wait for the result.

        `later_jobs` are those that are likely to follow, in order. Their prompts may be encoded with this job's.
        """
        with monitor.timed(TOTAL), monitor.timed("prepare"):
            task = _with_finishing_ready(self._settle(task, monitor), monitor)
            with self._open_clip(task, monitor, on_frame) as clip:
                attention, facts = self._make(task, monitor, clip, on_frame, later_jobs)
                result = task.done(task.output_folder, attention, facts, monitor)

        def pending() -> Result:
            with monitor.timed(TOTAL), monitor.timed("save"):
                return replace(result, output=clip.wait())

        return pending

    def stream(self, task: Task, monitor: Monitor, write: "WriteFrame") -> None:
        """Like `run`, but gives each delivered frame to `write`, and saves no video."""
        from reelwright.render.sink import CallbackSink  # NumPy would slow a dry run

        task = _with_finishing_ready(self._settle(task, monitor), monitor)
        self._make(task, monitor, CallbackSink(write))

    def evict_blocks(self) -> None:
        """Frees the card of transformer blocks, for another network. Those in RAM stay."""
        if self._models is not None:
            self._models.evict_blocks()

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
        return self.start_attempt(task, monitor, on_frame)()

    def start_attempt(
        self, task: Task, monitor: Monitor, on_frame: "WriteFrame | None" = None, later_jobs: Iterable[Job] = ()
    ) -> Pending:
        """Like `start`, but a failure in rendering or in saving gives a failed result."""

        def failed(error: Exception) -> Result:
            if isinstance(error, Cancelled):
                raise error
            message = str(error)
            if not isinstance(error, UserError):
                logging.getLogger(__name__).error("The job failed.", exc_info=error)
                message = f"{type(error).__name__}: {error}"
            return Result("failed", task.job, notices=monitor.notices, error=message, seconds=monitor.seconds)

        try:
            pending = self.start(task, monitor, on_frame, later_jobs)
        except Exception as error:
            result = failed(error)
            return lambda: result

        def outcome() -> Result:
            try:
                return pending()
            except Exception as error:
                return failed(error)

        return outcome

    def _plan_shots(self, board: Storyboard, model: Model) -> tuple[Plan, ...]:
        def plan(job: ResolvedJob) -> Plan:
            key = (job.model_dump_json(exclude=NO_PART_IN_A_PLAN), self.machine)
            return recall(key, lambda: make_plan(job, model, self.machine, read_measurements()))

        plans = []
        for shot in board.shots:
            with shot.blamed():
                plans.append(plan(shot.job))
        return tuple(plans)

    def _settle(self, task: Task, monitor: Monitor) -> Task:
        """Settles the task's plan, and gives its notices."""
        assert not self.machine.described, "a card that is not here can only be planned for"
        with monitor.timed("trials"):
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

    def _open_clip(self, task: Task, monitor: Monitor, on_frame: "WriteFrame | None") -> "WriteBehind":
        """The sink that saves the task's video, after the last one's."""
        with monitor.timed("import"):  # PyAV and NumPy would slow a dry run
            from reelwright.output import ClipWriter, WriteBehind, clear_leftovers, frames_that_may_wait

        if self._last_clip and self._last_job and _sample_alike(task.job, self._last_job):
            self._last_clip.join()  # or this job would find the latents that that one is about to delete
        clear_leftovers()
        finishing = task.finishing
        writer = ClipWriter(
            task.job, task.output_folder, task.record_extras(), finishing.output.frames, finishing.sound
        )
        if task.is_direct:
            clip = WriteBehind(
                writer, monitor, frames_that_may_wait(task.job.delivered_size), on_frame, self._last_clip
            )
        else:  # finishing sets the pace, and has its own use for the memory
            clip = WriteBehind(writer, monitor, 2, None, self._last_clip)
        self._last_job, self._last_clip = task.job, clip
        return clip

    def _make(
        self,
        task: Task,
        monitor: Monitor,
        sink: "FrameSink",
        on_frame: "WriteFrame | None" = None,
        later_jobs: Iterable[Job] = (),
    ) -> tuple[str, list["Facts"]]:
        """Samples and finishes a clip into a sink. Returns the attention that ran, and each rendered shot's facts."""
        from reelwright.finishing.stage import finisher
        from reelwright.render.shots import make_shots

        board = task.storyboard
        render_shot = partial(self._render, task, task.model.files(monitor), _prompts_from(task.job, later_jobs))
        if task.is_direct:
            facts = render_shot(0, board.shots[0].job, monitor, sink)
            return facts.attention, [facts]
        made = make_shots(board, task.model, monitor, render_shot, mark=task.mark, reuse=on_frame is None)
        if task.finishing.uses_networks:
            self.evict_blocks()
        with _sampling_kept(task.job, monitor), finisher(task.finishing, monitor, on_frame) as tools:
            for sound in made.sounds():
                sink.add_sound(sound)
            sink.start(made.attention)
            tools.write_all(made.frames(tools.finish), sink.write)
            sink.finish()
        return made.attention, made.facts

    def _render(
        self,
        task: Task,
        files: Files,
        later_prompts: Iterable[str],
        index: int,
        job: ResolvedJob,
        monitor: Monitor,
        sink: "FrameSink",
    ) -> "Facts":
        """Runs the pipeline for the shot with this index. Its imports are late because they load torch."""
        if self._models is None:
            first_expert = files["transformer"]
            spare_ram = self.machine.budget.ram - PROCESS_RAM
            with monitor.timed("import"), reading_ahead(weight_files(first_expert), spare_ram):
                import_pipeline()
        from reelwright.control.stage import with_control_ready
        from reelwright.render.model_cache import ModelCache
        from reelwright.render.pipeline import render

        if self._models is None:
            self._models = ModelCache(self.machine.device)
        job = with_control_ready(job, self.settings, self.machine.device, monitor, self.evict_blocks)
        return render(job, task.model, files, task.plans[index], self._models, monitor, sink, later_prompts)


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
    import_pipeline()
    import_libraries(model.family)


def _prompts_from(job: Job, later_jobs: Iterable[Job]) -> Iterator[str]:
    """The prompts of a job, and of the next jobs with its model. The jobs are read only as prompts are taken."""
    for each in chain([job], islice(later_jobs, LOOK_AHEAD)):
        if each.model == job.model:
            yield from filter(None, prompts_in(each.given()))


def _sample_alike(job: ResolvedJob, other: ResolvedJob) -> bool:
    """Whether two jobs differ at most in what becomes of their frames, and so share their saved latents."""
    own, others = (one.without_finishing().model_dump(exclude={"format", "preset", "name"}) for one in (job, other))
    return own == others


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
