"""The models and presets that suit a task, with their downloads, and the one to recommend on this machine."""

import time
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image

from reelwright.catalogue.definition import definition_files
from reelwright.catalogue.library import open_library
from reelwright.catalogue.model import DEMO, Model, find_model
from reelwright.job.files import preset_files, read_preset
from reelwright.job.options import Job
from reelwright.job.values import sides_of
from reelwright.prefetch import needs_of
from reelwright.runner import Runner
from reelwright.ui.app_state import AppState
from reelwright.ui.form.reading import find_preset
from reelwright.ui.form.state import Recipe, TaskName
from reelwright.ui.form.tasks import TASKS
from shared.errors import UserError

_RECOMMEND_FOR_SECONDS = 30


@dataclass(frozen=True)
class Offer:
    """A model or a preset that can be chosen."""

    name: str  # what a job calls it
    title: str
    download: int | None = None  # the bytes that it has still to fetch, if that is known
    has_licence: bool = False


def models_for(app: AppState, task: TaskName) -> list[Offer]:
    """The catalogue's models that suit the task and, unless the page is shared, the checkpoints in model folders."""
    settings = app.settings
    offers = []
    for name in definition_files():
        if (model := _model(app, name)) and TASKS[task].suits(model.spec.traits):
            download = download_bytes(app, model, Job())
            offers.append(Offer(name, model.definition.name, download, bool(model.spec.traits.licence)))
    if not app.path_policy.is_remote:
        for path in open_library(settings.model_folders, settings.downloads).checkpoints():
            model = _model(app, str(path))
            if not model or TASKS[task].suits(model.spec.traits):  # one that cannot run is explained once it is chosen
                offers.append(Offer(str(path), path.name, download_bytes(app, model, Job()) if model else None))
    return offers


def presets_for(app: AppState, task: TaskName) -> list[Offer]:
    """The presets whose model suits the task, then those that name no model."""
    with_model, without = [], []
    for name in preset_files():
        if not (job := find_preset(app, name)):
            without.append(Offer(name, "It cannot be read. Choose it to see why."))
        elif not job.model:
            without.append(Offer(name, describe_preset(name)))
        elif (model := _model(app, job.model, job.model_low)) and TASKS[task].suits(model.spec.traits):
            download = download_bytes(app, model, Job(preset=name))
            with_model.append(Offer(name, describe_preset(name), download, bool(model.spec.traits.licence)))
    return [*with_model, *without]


def describe_preset(name: str) -> str:
    with suppress(UserError):
        return read_preset(name)[1] or "One of your own"
    return ""


def download_bytes(app: AppState, model: Model, options: Job) -> int | None:
    """What the model would fetch with these options, even before its inputs are given or its licence is accepted."""
    settings = app.settings
    if licence := model.spec.traits.licence:
        settings = settings.changed(accept_licences=licence.id)
    with suppress(UserError):
        return sum(needs_of(model.id, options, settings, app.runner.machine).missing().values())
    with suppress(UserError):
        return model.download_bytes()
    return None


def recommended(app: AppState, task: TaskName) -> Recipe:
    """The first of the task's favourites that is on disk, or else that runs from memory, or else that fits at all."""
    return _recommended(app.runner, task, int(time.monotonic() / _RECOMMEND_FOR_SECONDS))


@lru_cache(maxsize=len(TASKS))
def _recommended(runner: Runner, task: TaskName, _period: int) -> Recipe:
    if runner.machine.device == "cpu" and TASKS[task].suits(find_model(DEMO).spec.traits):
        return Recipe(model=DEMO)
    ranked = []
    for place, name in enumerate(TASKS[task].favourites):
        with suppress(UserError):  # it does not fit
            ranked.append((_drawbacks(runner, _recipe(name)), place))
    _, place = min(ranked, default=((), -1))  # the last is the smallest
    return _recipe(TASKS[task].favourites[place])


def _recipe(name: str) -> Recipe:
    if name in definition_files():
        return Recipe(model=name)
    return Recipe(model=read_preset(name)[0].model or "", presets=[name])


def _drawbacks(runner: Runner, recipe: Recipe) -> tuple[bool, ...]:
    """Whether the recipe needs a download, and whether it would read blocks from disk at each step."""
    model = find_model(recipe.model, runner.settings)
    if not model.definition.may_be_suggested:
        raise UserError(f"{model.id} is never recommended.")
    options = {"model": recipe.model, "preset": recipe.presets or None, "prompt": "a"}
    with TemporaryDirectory() as folder:
        if model.spec.traits.needs_first_frame:
            options["image"] = str(Path(folder) / "blank.png")
            Image.new("L", sides_of(str(model.definition.defaults.size))).save(str(options["image"]))
        planned = runner.prepare(Job.parse(options))
    return planned.model.download_bytes() > 0, planned.plan.memory.mapped > 0


def _model(app: AppState, name: str, low: str | None = None) -> Model | None:
    with suppress(UserError):
        return find_model(name, app.settings, low)
    return None
