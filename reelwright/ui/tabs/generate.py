"""The Generate tab: the form, and the job that the worker is running."""

from pathlib import Path
from typing import Any

import gradio as gr

from reelwright.queue.entry import QueueEntry
from reelwright.ui import markup
from reelwright.ui.app_state import AppState
from reelwright.ui.events import follow, on, panel, video_player
from reelwright.ui.files import Playable
from reelwright.ui.form import Form, Updates
from reelwright.ui.markup import tag
from reelwright.ui.shell import Shell
from reelwright.ui.wording import on_page


def build(shell: Shell, opener: Any) -> Form:
    """Lays out the tab, and returns its form, which other tabs fill or read. It takes the files of the `opener`."""
    app = shell.app
    with gr.Row(elem_id="generate-columns"):
        with gr.Column(min_width=480, scale=6):
            form = Form(app)
        with gr.Column(min_width=380, scale=5, elem_id="result"):
            stage = panel(elem_id="stage")
            player = video_player("player", 380)
            status = panel(elem_id="status")

    def take(event: gr.EventData) -> Updates:
        return form.drop(str(event.path)) | shell.go_to("generate")

    def cancel(event: gr.EventData) -> None:
        app.queue.cancel(int(event.id))

    on(opener.upload, take, None, [*form.outputs, shell.tabs])
    on(status.click, cancel)
    follow(shell.ticks, lambda: _view(app), [stage, player, player, status])
    return form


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
    return markup.join([markup.job_card(entry), markup.notes([*saved, *map(on_page, entry.all_notices)])])
