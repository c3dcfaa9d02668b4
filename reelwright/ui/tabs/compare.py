"""The Compare tab: the form's job under each value of one or two keys, and the history of comparisons."""

from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import gradio as gr
from markupsafe import Markup

from models.family import Traits
from reelwright.compare import KEYS_WITH_AN_EXACT_VALUE
from reelwright.job.options import PROMPTS, Job
from reelwright.queue.comparisons import Record, adopt, forget_record, read_records, record_name, record_names
from reelwright.queue.store import Queue
from reelwright.ui import markup
from reelwright.ui.comparing import key_choices, read_sweep, submit_comparison, value_choices
from reelwright.ui.events import follow, on, panel, toast, video_player
from reelwright.ui.files import Playable
from reelwright.ui.form import Form
from reelwright.ui.markup import button, join, tag
from reelwright.ui.question import question, question_panel
from reelwright.ui.shell import Shell
from reelwright.ui.wording import on_page
from shared.errors import UserError

GUIDE = (
    "Speed and Memory are against the first run: a speed of 2.00x takes half its time to denoise.",
    "PSNR says how close a video is to the first run's, before compression. It does not say which is better.",
    "As a rule of thumb: above 40 dB they look the same, from 30 to 40 fine details differ, from 20 to 30 textures "
    "and small movements do, and below 20 it is another video. It is blank if sizes or lengths differ.",
)
_NOTHING = ("Nothing else", "")


@dataclass(frozen=True)
class _Axis:
    """The controls for one key and its values."""

    key: Any
    ticked: Any
    typed: Any


def build(shell: Shell, form: Form) -> None:
    """Lays out the tab."""
    app = shell.app
    adopt(app.queue.comparisons())
    with gr.Row():
        with gr.Column(scale=2, min_width=300):
            subject = panel()
            axes = [_axis(shell, form, "Vary", "attention"), _axis(shell, form, "Also vary", "")]
            start = gr.Button("Run the comparison", variant="primary")
        with gr.Column(scale=3, min_width=340):
            _results(shell)
    controls = {control for axis in axes for control in (axis.key, axis.ticked, axis.typed)}
    submitted: dict[str, int] = {}  # the id of each comparison, by what was asked

    def describe(values: dict[Any, Any]) -> dict[Any, Any]:
        try:
            job = form.read(values).model_copy(update={"repeat": 1})
            facts = markup.facts(app.prepare(job).job.given() | {"seed": job.seed})
            body = join([tag("p.rw-prompt", job.prompt), markup.notes([facts])])
        except UserError as error:
            job, body = Job(), markup.error(on_page(str(error)))
        keys = key_choices(job)
        return {
            subject: tag(
                "div.rw-card", markup.notes(["The job on the Generate tab, with one seed for all runs:"]), body
            ),
            axes[0].key: gr.update(choices=keys),
            axes[1].key: gr.update(choices=[_NOTHING, *keys]),
        }

    def submit(values: dict[Any, Any]) -> None:
        job = form.read(values)
        sweep = read_sweep([(values[axis.key], values[axis.ticked], values[axis.typed]) for axis in axes])
        asked = repr((job, sweep))
        if submitted.get(asked) in [entry.id for entry in app.queue.comparisons() if entry.is_active]:
            toast(f"That comparison is in the queue already, as job {submitted[asked]}.")
            return
        submitted[asked] = submit_comparison(app, job, sweep)
        toast(f"The comparison is job {submitted[asked]} in the queue.")

    on(shell.opened("compare"), describe, form.inputs, [subject, axes[0].key, axes[1].key])
    on(start.click, submit, {*form.inputs, *controls}, concurrency_limit=1)


def _axis(shell: Shell, form: Form, label: str, key: str) -> _Axis:
    app = shell.app

    def ticked(key: str, traits: Traits | None = None) -> dict[str, Any]:
        choices = value_choices(app, key, traits)
        info = "The exact one always runs too." if key in KEYS_WITH_AN_EXACT_VALUE else ""
        return {"choices": choices, "value": [], "visible": bool(choices), "info": info}

    def typed(key: str) -> dict[str, Any]:
        is_typed = bool(key) and (key == "model" or not value_choices(app, key))  # a checkpoint's name is typed
        hint = "One on each line" if key in PROMPTS else "With commas between them, or one on each line"
        about = Job.model_fields[key].description if key in Job.model_fields else ""
        return {"value": "", "visible": is_typed, "placeholder": hint, "info": about}

    with gr.Group():
        axis = _Axis(
            gr.Dropdown([*([] if key else [_NOTHING]), *key_choices(Job())], value=key, label=label),
            gr.CheckboxGroup(label="Values to try", **ticked(key)),
            gr.Textbox(label="Values", lines=2, **typed(key)),
        )

    def follow_key(values: dict[Any, Any]) -> list[Any]:
        key = values[axis.key]
        return [gr.update(**ticked(key, form.traits(values))), gr.update(**typed(key))]

    def follow_model(values: dict[Any, Any]) -> Any:
        choices = value_choices(app, values[axis.key], form.traits(values))
        if set(values[axis.ticked]) <= set(choices):
            return gr.update(choices=choices)  # a box that is ticked meanwhile stays ticked
        return gr.update(choices=choices, value=[value for value in values[axis.ticked] if value in choices])

    on(axis.key.change, follow_key, {*form.inputs, axis.key}, [axis.ticked, axis.typed])
    on(shell.opened("compare"), follow_model, {*form.inputs, axis.key, axis.ticked}, axis.ticked)
    return axis


def _results(shell: Shell) -> None:
    """Lays out the comparisons in the queue, the one that is shown, and the history."""
    queue = shell.app.queue
    active = panel(elem_id="comparing", elem_classes="rw-optional")
    player = video_player("sheet", 320)
    result = panel(elem_id="comparison")
    history = panel(elem_id="history", elem_classes="rw-optional")
    asking = question_panel()
    known = gr.State(None)  # the names of the records that this browser tab has listed
    outputs = [player, result, history]

    def show(name: str | None = None) -> dict[Any, Any]:
        """Shows that record, or else the newest."""
        records, unreadable = read_records()
        name = name if name in records else next(iter(records), None)
        record = records.get(name or "")
        video = Playable(record.video if record else None)()
        return {
            player: gr.update(value=video, visible=bool(video)),
            result: _result(record),
            history: _history(records, name, unreadable),
        }

    def show_news(listed: list[str] | None) -> Any:
        names = record_names()
        return gr.skip() if names == listed else {known: names} | show()

    def act(event: gr.EventData) -> dict[Any, Any]:
        name = str(event.id)
        if event.action == "show":
            return show(name)
        if event.action == "ask-forget":
            text = tag("p", "Its figures are deleted. Its videos stay in the output folder.")
            return {asking: question("Forget this comparison?", text, button("Forget", "forget", name))}
        if event.action == "forget":
            _forget(queue, name)
        return {asking: ""}

    def cancel(event: gr.EventData) -> None:
        queue.cancel(int(event.id))

    ticks = [shell.opened("compare"), shell.ticks_of("compare")]
    on(ticks, show_news, known, [known, *outputs], queue=False, trigger_mode="once")
    on([history.click, asking.click], act, None, [*outputs, asking])
    on(active.click, cancel)
    follow(ticks, lambda: [_active(queue)], [active])


def _forget(queue: Queue, name: str) -> None:
    """Deletes a record, and its finished entry, from which the next start would bring it back."""
    for entry in queue.comparisons():
        if entry.status == "done" and record_name(entry) == name:
            queue.remove(entry.id)
    forget_record(name)


def _active(queue: Queue) -> Markup:
    """The comparisons that wait or run, and the last one if it failed."""
    entries = queue.comparisons()
    cards = [markup.job_card(entry, button("Cancel", "cancel", entry.id)) for entry in entries if entry.is_active]
    failed = [markup.job_card(entry) for entry in entries[:1] if entry.status == "failed"]
    return join([*reversed(cards), *failed])


def _result(record: Record | None) -> Markup:
    if not record:
        return markup.empty("No comparison yet", "Videos play here side by side, with their time, memory and PSNR.")
    missing = [] if Path(record.video).exists() else ["Its video has been moved or deleted."]
    table = [[*cells, on_page(note)] for *cells, note in record.table]
    return join([markup.table(table), markup.notes([*missing, *map(on_page, record.notices), *GUIDE])])


def _history(records: dict[str, Record], shown: str | None, unreadable: list[Path]) -> Markup:
    def row(name: str, record: Record) -> Markup:
        varied = " · ".join(f"{key}: {', '.join(values)}" for key, values in record.sweep.items())
        when = f"{datetime.fromtimestamp(record.time):%d %b %Y, %H:%M}"
        about = f"{when} · {record.job.get('prompt', '')}"
        text = tag("div.rw-text", tag("p", varied), tag("p.rw-note.rw-prompt", about))
        buttons = button("Show", "show", name), button("Forget", "ask-forget", name)
        return tag("div.rw-job", text, tag("div.rw-actions", *buttons), aria_current=str(name == shown).lower())

    problems = [f'"{path.name}" is damaged, or from a newer Reelwright, so it is not listed.' for path in unreadable]
    rows = [row(name, record) for name, record in records.items()]
    return join([tag("h2.rw-heading", "History"), *rows, markup.notes(problems)])
