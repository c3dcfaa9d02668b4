"""The Generate tab: the form, its plan, and the job that the worker is running."""

from pathlib import Path
from typing import Any

import gradio as gr

from reelwright.queue.entry import QueueEntry
from reelwright.resolve.options import draws_seed
from reelwright.task import Task
from reelwright.ui import markup
from reelwright.ui.app_state import AppState
from reelwright.ui.events import follow, on, panel, toast, video_player
from reelwright.ui.files import Playable
from reelwright.ui.form import Form, Updates
from reelwright.ui.markup import tag
from reelwright.ui.presets import save_preset
from shared.errors import UserError


def build(app: AppState, load: Any, ticks: list[Any]) -> Form:
    """Lays out the tab, and returns its form, which other tabs fill or read."""
    with gr.Row():
        with gr.Column(min_width=480):
            form = Form(app)
            with gr.Accordion("Save as a preset", open=False), gr.Row(equal_height=True):
                name = gr.Textbox(label="Preset name", placeholder="Name", max_lines=1, container=False, scale=3)
                save = gr.Button("Save preset", min_width=120)
        with gr.Column(min_width=420):
            stage = panel(elem_id="stage")
            player = video_player("player", 380)
            status = panel(elem_id="status")

    def plan(values: Updates) -> str:
        try:
            job = app.repeats_of(form.read(values))[0]
            task = app.prepare(job if job.prompt or job.window_prompts else job.model_copy(update={"prompt": "a"}))
        except UserError as error:
            return markup.error(str(error))
        return _plan_html(task, None if draws_seed(job, task.model) else task.job.seed)

    def submit(values: Updates) -> Updates:
        if editing := values[form.editing]:
            app.edit(editing, form.read(values))
            toast(f"Job {editing} is changed.")
        else:
            job = form.read(values)
            id, count = app.submit(job), len(app.repeats_of(job))
            toast(f"Job {id} is in the queue." if count == 1 else f"{count} jobs are in the queue, from job {id} on.")
        return form.mode(None)

    def save_as_preset(values: Updates) -> Updates:
        job = form.read_as_typed(values)
        app.path_policy.check(job, app.settings)
        saved = save_preset(values[name], job).stem
        toast(f'The preset "{saved}" is saved.')
        return form.revised([f'Saved as the preset "{saved}", without any uploads. --preset finds it too.'])

    def cancel(event: gr.EventData) -> None:
        app.queue.cancel(int(event.id))

    form.connect(load, plan, also_replan=player.change)  # a finished job improves the time estimate
    on(form.submit.click, submit, {*form.inputs, form.editing}, list(form.mode(None)))
    on([save.click, name.submit], save_as_preset, {*form.inputs, name}, [form.revision, form.report])
    on(status.click, cancel)
    follow(ticks, lambda: _view(app), [stage, player, player, status])
    return form


def _plan_html(task: Task, seed: int | None) -> str:
    """The plan under the Generate button. `seed` is None if it is random, since that is drawn again when queueing."""
    facts = markup.facts(task.job.given() | {"model": None, "seed": seed})
    download = "" if task.model.download_bytes() or task.finishing.missing_sources() else " · nothing to download"
    headline = tag("p", tag("b.rw-fits", "Fits. "), facts, download)
    description = task.description()
    summary = tag("summary", f"{description.memory} · {description.time}")
    details = tag("details", summary, markup.notes(description.details))
    return markup.join([headline, details, markup.notes(task.planned().notices)])


def _view(app: AppState) -> list[Any]:
    """The right-hand column for the running job, or else the next one, or else the last."""
    queue = app.queue
    active = queue.entries("running", limit=1) or queue.entries("waiting", limit=1)
    entry = next(iter(active or queue.entries("done", "failed", "cancelled", limit=1, last_first=True)), None)
    plays = bool(entry and entry.status == "done" and Path(entry.output or "").is_file())
    video = Playable(entry.output if entry and plays else None)
    stage = "" if plays else _stage(entry, queue.is_paused())
    return [stage, gr.update(visible=plays), video, _status(app, entry)]


def _stage(entry: QueueEntry | None, is_paused: bool) -> str:
    """What stands in the player's place: the live preview, or a hint."""
    if entry and entry.progress and entry.progress.preview:
        content = markup.picture(entry.progress.preview, "Live preview")
    elif entry and entry.status == "waiting" and is_paused:
        content = markup.empty("The queue is paused", "Resume it on the Queue tab.")
    elif entry and entry.is_active:
        content = markup.empty("Getting ready", "A preview shows here from the first step. You may close the page.")
    else:
        content = markup.empty("Your video will play here", "Write a prompt and press Generate.")
    return tag("div.rw-stage", content)


def _status(app: AppState, entry: QueueEntry | None) -> str:
    """The job's card under the player."""
    if not entry:
        return ""
    if entry.is_active:
        others = app.queue.counts().get("waiting", 0)
        if entry.status == "waiting":
            others -= 1
        card = markup.job_card(entry, markup.button("Cancel", "cancel", entry.id))
        return markup.join([card, markup.notes([f"{others} more waiting."] if others > 0 else [])])
    saved = [f"Saved as {Path(entry.output).name}"] if entry.output else []
    return markup.join([markup.job_card(entry), markup.notes([*saved, *entry.all_notices])])
