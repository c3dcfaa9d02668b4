"""The Gallery tab. Its script does the work through `gallery/routes.py`; only what fills the form comes here."""

import gradio as gr

from reelwright.output import read_job
from reelwright.ui.events import on
from reelwright.ui.form import Form, Updates
from reelwright.ui.gallery.actions import Gallery
from reelwright.ui.shell import Shell
from reelwright.ui.widget import widget


def build(shell: Shell, form: Form) -> None:
    """Lays out the tab."""
    app = shell.app
    view = widget("gallery", "gallery_grid", "gallery_viewer")

    def to_form(event: gr.EventData) -> Updates:
        path = Gallery(app).clip(str(event.id)).file.path
        updates = form.fill(read_job(path)) if event.action == "reuse" else form.follow(path, event.action)
        return updates | shell.go_to("generate")

    on(view.click, to_form, None, [*form.outputs, shell.tabs])
