"""Shows a job in the form: a whole one from a video or the queue, or the few options that a dropped file states."""

from contextlib import suppress
from typing import Any

from reelwright.catalogue.model import DEMO, default_model, find_model
from reelwright.job.files import preset_files
from reelwright.job.options import INPUTS, Job, ResolvedJob
from reelwright.job.shots import requests_of
from reelwright.job.values import SOURCE
from reelwright.resolve.options import resolve
from reelwright.ui.app_state import AppState
from reelwright.ui.form import choosing
from reelwright.ui.form.offers import recommended
from reelwright.ui.form.parts import put_file, put_options, put_shots
from reelwright.ui.form.reading import Reading, find_preset
from reelwright.ui.form.state import FormState, Recipe
from reelwright.ui.form.tasks import TASKS, task_for
from shared.errors import UserError
from shared.memo import remembering

EXAMPLE = "a red circle moving left"
# The options whose defaults depend on other options or on the inputs.
_DERIVED = ("size", "frames", "window", "guidance_low", "attention", "output_size", "output_fps")
# What a clip does not pass on to a new job that follows it.
_NOT_PASSED_ON = (*INPUTS, "seed", "strength", "keep_source", "name", "attention", "precision", "window_prompts")
_FOR_ANY_MODEL = ("prompt", "quality", "output_fps", "interpolator", "output_size", "upscaler", "format", "metadata")


def first_state(app: AppState) -> FormState:
    """The form on a first visit."""
    model = default_model(app.runner.machine.device)
    return FormState(values={"model": model, "prompt": EXAMPLE if model == DEMO else ""})


def state_of(app: AppState, job: Job) -> FormState:
    """A form that holds this whole job. What is only a default or a preset's value is left blank."""
    state = FormState()
    with remembering():  # the job is resolved many times
        overlay(app, state, _as_a_user_would_set_it(app, job))
    given = [key for key in INPUTS if state.has(key)]
    state.task = task_for(given, Reading(app, state).traits)
    state.added = [key for key in given if key not in TASKS[state.task].inputs]
    return state


def overlay(app: AppState, state: FormState, job: Job) -> None:
    """Changes only what the job states. One that names a model takes the place of the presets that name one."""
    shown = Reading(app, state).inputs
    if job.model:
        choosing.use_recipe(app, state, Recipe(model=job.model))
    for name in job.presets:
        choosing.choose_preset(app, state, name)
    put_options(app, state, state, job)
    if job.shots is not None:
        put_shots(app, state, job.shots)
    choosing.show_inputs(app, state, [key for key in INPUTS if getattr(job, key)])
    choosing.follow_the_model(app, state, shown)


def state_after(app: AppState, job: Job, key: str, path: str) -> FormState:
    """A form for the clip that follows the job's, with that video or its last frame at `path` as the input `key`."""
    task = task_for([key], None)
    options = _passed_on(job)
    traits = Reading(app, FormState(values={"model": job.model or ""})).traits
    if traits and not TASKS[task].suits(traits):
        options = {name: value for name, value in options.items() if name in ("model", *_FOR_ANY_MODEL)}
    options |= {key: path, "keep_source": True if task == "extend" else None}
    state = state_of(app, Job.parse(options))
    state.task, state.added, state.report = task, [], []
    put_file(state, key, path)
    if not job.model:
        choosing.use_recipe(app, state, recommended(app, task))
    choosing.ensure_suitable_model(app, state)
    return state


def _passed_on(job: Job) -> dict[str, Any]:
    """The options of the job's last shot and window that suit a new clip, which takes today's settings."""
    last = requests_of(job)[-1]
    options = last.options | {"loras": [lora for layer in last.loras for lora in layer]}
    if prompts := options.get("window_prompts"):
        options["prompt"] = prompts[-1]
    dropped = [*_NOT_PASSED_ON, *(["audio"] if job.audio == SOURCE else [])]
    return {key: value for key, value in options.items() if key not in dropped}


def _as_a_user_would_set_it(app: AppState, job: Job) -> Job:
    """The same job in as few options as can be, so that the others follow when the model is changed."""
    if job.presets:
        return job
    target = _resolved(app, job.given())
    preset, own_loras = _preset_within(app, job, target) if target else (None, job.loras)
    reading = Reading(app, FormState(values={"model": job.model or ""}, presets=[preset] if preset else []))

    def is_inherited(key: str, value: Any) -> bool:
        return value == reading.inherited(key).value

    options = job.model_copy(update={"preset": preset, "loras": own_loras}).given()
    kept = ("model", "prompt", *(_DERIVED if target else ()))
    options = {key: value for key, value in options.items() if key in kept or not is_inherited(key, value)}
    if not target:
        return Job.parse(options)
    if options.get("keep_source") and not preset:
        options.setdefault("loras", [])  # as the form will send it
    for key in _DERIVED:
        fewer = {name: value for name, value in options.items() if name != key}
        if key in options and _resolved(app, fewer) == target:
            options = fewer
    return Job.parse(options) if _resolved(app, options) == target else job


def _preset_within(app: AppState, job: Job, target: ResolvedJob) -> tuple[str | None, Any]:
    """The preset with LoRAs that the job seems to have been made with, and the LoRAs that are not that preset's."""
    given = job.given()
    best: tuple[str | None, Any] = None, job.loras
    for name in preset_files():
        preset = find_preset(app, name)
        if not (preset and preset.model and preset.loras and job.loras):
            continue
        if any(given.get(key) != value for key, value in preset.given().items() if key != "loras"):
            continue
        others = job.loras[len(preset.loras) :]
        with_preset = job.model_copy(update={"preset": name, "loras": others})
        if len(others) < len(best[1]) and _resolved(app, with_preset.given()) == target:
            best = name, others
    return best


def _resolved(app: AppState, options: dict[str, Any]) -> ResolvedJob | None:
    """The job with every choice made, for comparing. None if it cannot run as it is."""
    with suppress(UserError):
        job = Job.parse({"seed": 0} | options)
        app.path_policy.check(job, app.settings)
        resolved, _, _ = resolve(job, app.settings, app.runner.machine.device, find_model)
        return resolved.model_copy(update={"preset": None})
    return None
