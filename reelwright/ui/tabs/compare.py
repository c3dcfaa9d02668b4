"""The Compare tab: the form's job under each value of one or two keys."""

from typing import Any

import gradio as gr

from reelwright.compare import KEYS_WITH_AN_EXACT_VALUE as KEYS
from reelwright.doctor import read_report
from reelwright.job.options import Job
from reelwright.job.sweeps import parse_sweeps
from reelwright.job.values import PRECISIONS
from reelwright.queue.entry import Variants
from reelwright.ui import markup
from reelwright.ui.app_state import AppState
from reelwright.ui.events import follow, on, panel, toast, video_player
from reelwright.ui.fields import as_text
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
            typed = gr.Textbox(label="Other keys", info="One on a line, like steps=4,8 or loras.1=0.5,1.", lines=2)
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
        id = app.submit(form.read(values), _variants(values[key], values[picks], values[typed]))
        toast(f"The comparison is job {id} in the queue.")

    def cancel(event: gr.EventData) -> None:
        app.queue.cancel(int(event.id))

    on(opened, describe, form.inputs, subject)
    on(key.input, lambda key: gr.update(choices=_choices(app, key), value=[]), key, picks)
    on(start.click, submit, {*form.inputs, key, picks, typed})
    on(result.click, cancel)
    follow(ticks, lambda: _view(app), [player, player, result])


def _variants(key: str, picks: list[str], typed: str) -> Variants:
    """What to compare: the ticked values of `key`, and the keys that are typed."""
    lines = [f"{key}={','.join(picks)}"] if picks else []
    sweep = parse_sweeps(lines + [line for line in typed.splitlines() if line.strip()], Job())
    if len(sweep) not in (1, 2):
        raise UserError("Compare one key or two. Tick at least one value, or type a line like steps=4,8.")
    texts = {key: [as_text(key, value) for value in values] for key, values in sweep.items()}
    first = next(iter(texts))
    return Variants(key=first, values=texts.pop(first), others=texts)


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
        hint = "PSNR is against the first run, before compression. Higher is closer."
        parts = markup.table(entry.made.table), markup.notes([hint, *entry.all_notices]), markup.job_card(entry)
        body = markup.join(parts)
    else:
        buttons = [markup.button("Cancel", "cancel", entry.id)] if entry.is_active else []
        body = markup.job_card(entry, *buttons)
    output = entry.output if entry else None
    return [gr.update(visible=bool(output)), Playable(output), body]
