"""The Queue tab. Its script does the work through `queue_routes.py`; only what fills the form comes here."""

import gradio as gr

from reelwright.job.options import Job
from reelwright.ui.events import on
from reelwright.ui.form import Form, Updates
from reelwright.ui.shell import Shell
from reelwright.ui.widget import widget


def build(shell: Shell, form: Form) -> None:
    """Lays out the tab."""
    app = shell.app
    view = widget("queue")

    def edit(event: gr.EventData) -> Updates:
        entry = app.queue.hold(int(event.id))
        return form.fill(Job.parse(entry.job), editing=entry.id) | shell.go_to("generate")

    on(view.click, edit, None, [*form.outputs, shell.tabs])
