"""The page as a whole."""

import gradio as gr

from reelwright.ui import api, restore, uploads
from reelwright.ui.app_state import AppState
from reelwright.ui.files import KEEP_SECONDS
from reelwright.ui.markup import tag
from reelwright.ui.tabs import compare, gallery, generate, queue, settings

TICK = 1.0


def build_page(app: AppState) -> gr.Blocks:
    """Lays out the header and the tabs, and registers the API."""
    with gr.Blocks(
        title="Reelwright", analytics_enabled=False, fill_width=True, delete_cache=(3600, KEEP_SECONDS)
    ) as page:
        with gr.Row(elem_id="header"):
            gr.HTML(tag("div.rw-brand", tag("h1", "Reelwright"), tag("span", f"on {app.runner.machine.name}")))
            opener = restore.opener()
        ticks = [page.load, gr.Timer(TICK).tick]
        with gr.Tabs() as tabs:
            with gr.Tab("Generate", id="generate"):
                form = generate.build(app, page.load, ticks)
            with gr.Tab("Queue"):
                queue.build(app, form, tabs, ticks)
            with gr.Tab("Gallery") as tab:
                gallery.build(app, form, tabs, tab.select)
            with gr.Tab("Compare") as tab:
                compare.build(app, form, tab.select, ticks)
            with gr.Tab("Settings") as tab:
                settings.build(app, tab.select)
        restore.connect(app, opener, form, tabs)
        uploads.connect(form, page.load)
        api.build(app)
    return page
