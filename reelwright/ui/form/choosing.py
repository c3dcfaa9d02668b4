"""Choosing a task, a model or a preset, and what follows from it for the rest of the form."""

from reelwright.catalogue.definition import definition_files
from reelwright.job.options import INPUTS
from reelwright.job.paths import unquoted
from reelwright.job.values import MAX_PRESETS
from reelwright.ui.app_state import AppState
from reelwright.ui.fields import label
from reelwright.ui.form.offers import recommended
from reelwright.ui.form.parts import put_shots
from reelwright.ui.form.reading import Reading, find_preset
from reelwright.ui.form.state import FormState, Recipe, TaskName
from reelwright.ui.form.tasks import TASKS, task_for
from shared.errors import UserError


def choose_task(app: AppState, state: FormState, task: TaskName) -> None:
    """Switches the task. It gets the model that it had before, or keeps this one, or else takes the recommended one."""
    if task == state.task:
        return
    reading = Reading(app, state)
    current = Recipe(model=reading.model_name, presets=list(state.presets))
    state.recipes[state.task] = current
    _enter(state, task)
    if (earlier := state.recipes.get(task, current)) != current:
        use_recipe(app, state, earlier)
    ensure_suitable_model(app, state)


def ensure_suitable_model(app: AppState, state: FormState) -> None:
    """Replaces a model that cannot do the task with the recommended one, and says so."""
    before = Reading(app, state)
    if before.model and not before.task.suits(before.model.spec.traits):
        use_recipe(app, state, recommended(app, state.task))
        after = Reading(app, state)
        new = after.model.definition.name if after.model else after.model_name
        state.report.append(f'"{before.model.definition.name}" cannot do this, so the model is now "{new}".')


def use_recipe(app: AppState, state: FormState, recipe: Recipe) -> None:
    """Sets the model and its presets. Presets that name no model stay."""
    state.presets = [name for name in state.presets if not _model_of(app, name)]
    for name in recipe.presets:
        _add_preset(app, state, name)
    _set_model(app, state, recipe.model)


def choose_model(app: AppState, state: FormState, name: str) -> None:
    """Sets the model, and removes the presets that are for another. They stay for a file, which may be a finetune."""
    name = unquoted(name.strip())
    shown = Reading(app, state).inputs
    if name.lower() in definition_files():
        name = name.lower()
        for preset in [preset for preset in state.presets if _model_of(app, preset) not in (None, name)]:
            state.presets.remove(preset)
            state.report.append(f'The preset "{preset}" is for another model, so it is removed.')
    _set_model(app, state, name)
    follow_the_model(app, state, shown)


def choose_preset(app: AppState, state: FormState, name: str) -> None:
    """Adds a preset. The controls that it sets are cleared, since they would override it, but a typed prompt stays."""
    shown = Reading(app, state).inputs
    _add_preset(app, state, unquoted(name.strip()))
    follow_the_model(app, state, shown)


def remove_preset(app: AppState, state: FormState, name: str) -> None:
    """Removes a preset, and keeps the model that is in view."""
    state.values["model"] = Reading(app, state).model_name
    state.presets = [each for each in state.presets if each != name]


def follow_the_model(app: AppState, state: FormState, shown: tuple[str, ...]) -> None:
    """Switches the task if the model cannot do it, and names each input that was `shown` and no longer is."""
    reading = Reading(app, state)
    if reading.traits and not reading.task.suits(reading.traits):
        _enter(state, task_for([key for key in shown if state.has(key)], reading.traits))
        state.report.append(f"This model cannot do that task, so the task is now {TASKS[state.task].title}.")
    now = Reading(app, state).inputs
    for key in shown:
        if state.has(key) and key not in now:
            state.report.append(f"The {label(key)} is set aside, and comes back with a model that takes it.")


def show_inputs(app: AppState, state: FormState, keys: list[str]) -> None:
    """Brings these inputs into view, under the task that they imply."""
    reading = Reading(app, state)
    if not set(keys) <= set(reading.inputs):
        in_view = [key for key in reading.inputs if state.has(key)]
        state.task = task_for([*keys, *in_view], reading.traits, state.task)
        state.added = [key for key in INPUTS if key in (*keys, *in_view) and key not in TASKS[state.task].inputs]
    shown = Reading(app, state).inputs
    state.report += [f"The {label(key)} is set aside: this model takes none." for key in keys if key not in shown]


def _enter(state: FormState, task: TaskName) -> None:
    state.task = task
    state.added = []
    if task == "extend" and not state.has("keep_source"):
        state.set("keep_source", "on")


def _set_model(app: AppState, state: FormState, name: str) -> None:
    if name != Reading(app, state).model_name:
        state.clear("model_low")  # it is the other half of the model before
    state.set("model", name)


def _add_preset(app: AppState, state: FormState, name: str) -> None:
    preset = find_preset(app, name)
    stated = preset.given() if preset else {}
    if preset and preset.model:
        state.presets = [other for other in state.presets if not _model_of(app, other)]
        state.clear("model_low")
    state.presets = [*(other for other in state.presets if other != name), name]
    if len(state.presets) > MAX_PRESETS:
        raise UserError(f"A job takes {MAX_PRESETS} presets at most. Remove one first.")
    for key in stated.keys() - {"prompt", "window_prompts", *INPUTS}:
        state.clear_with_rivals(key)
    if "guidance" in stated:
        state.clear("guidance_low")
    if preset and preset.shots and not state.shots:
        put_shots(app, state, preset.shots)
    if "prompt" in stated and state.has("prompt") and state.text("prompt") != stated["prompt"]:
        state.report.append(f'Your prompt stays. Empty its box to use that of "{name}".')


def _model_of(app: AppState, preset: str) -> str | None:
    job = find_preset(app, preset)
    return job.model if job else None
