"""The Compare tab: the form's job under several attention modes or precisions."""

from typing import Any

import gradio as gr

from reelwright.compare import KEYS
from reelwright.doctor import read_report
from reelwright.job.options import PRECISIONS
from reelwright.queue.entry import Variants
from reelwright.ui import markup
from reelwright.ui.app_state import AppState
from reelwright.ui.events import follow, on, panel, toast, video_player
from reelwright.ui.files import Playable
from reelwright.ui.form import Form, Updates
from reelwright.ui.markup import tag
from shared.errors import UserError


def build(app: AppState, form: Form, opened: Any, ticks: list[Any]) -> None:
    """Lays out the tab. `opened` is the event of selecting it, and `ticks` are those that refresh it."""
    with gr.Row():
        with gr.Column(min_width=340):
            subject = panel()
            key = gr.Radio([(key.capitalize(), key) for key in KEYS], value=KEYS[0], label="Vary")
            picks = gr.CheckboxGroup(_choices(app, KEYS[0]), label="Try", info="The exact one always runs too.")
            start = gr.Button("Run the comparison", variant="primary")
        with gr.Column(scale=2, min_width=480):
            player = video_player("sheet", 320)
            result = panel(elem_id="comparison")

    def describe(values: Updates) -> str:
        try:
            job = form.read(values)
            facts = markup.facts(app.prepare(job).job.given() | {"seed": job.seed})
            body = markup.join([tag("p.rw-prompt", job.prompt), markup.notes([facts])])
        except UserError as error:
            body = markup.error(str(error))
        return tag("div.rw-card", markup.notes(["The job on the Generate tab, with one seed for all runs:"]), body)

    def submit(values: Updates) -> None:
        id = app.submit(form.read(values), Variants(key=values[key], values=values[picks]))
        toast(f"The comparison is job {id} in the queue.")

    def cancel(event: gr.EventData) -> None:
        app.queue.cancel(int(event.id))

    on(opened, describe, form.inputs, subject)
    on(key.input, lambda key: gr.update(choices=_choices(app, key), value=[]), key, picks)
    on(start.click, submit, {*form.inputs, key, picks})
    on(result.click, cancel)
    follow(ticks, lambda: _view(app), [player, player, result])


def _choices(app: AppState, key: str) -> list[str]:
    """The values of `key` that are worth trying on this machine."""
    if key == "precision":
        return [precision for precision in PRECISIONS if precision != "auto"]
    return [row.name for row in read_report(app.runner.machine).attention if row.status in ("usable", "not measured")]


def _view(app: AppState) -> list[Any]:
    """The latest comparison: whether the player shows, its video, and the panel's HTML."""
    entry = app.queue.last_comparison()
    if not entry:
        body = markup.empty("No comparison yet", "Videos play here side by side, with time, memory and PSNR.")
    elif entry.status == "done" and entry.made:
        hint = "PSNR is against the exact run, before compression. Higher is closer."
        parts = markup.table(entry.made.table), markup.notes([hint, *entry.all_notices]), markup.job_card(entry)
        body = markup.join(parts)
    else:
        buttons = [markup.button("Cancel", "cancel", entry.id)] if entry.is_active else []
        body = markup.job_card(entry, *buttons)
    output = entry.output if entry else None
    return [gr.update(visible=bool(output)), Playable(output), body]
