"""The page as a whole."""

import gradio as gr

from reelwright.ui import api, restore
from reelwright.ui.app_state import AppState
from reelwright.ui.files import KEEP_SECONDS
from reelwright.ui.markup import tag
from reelwright.ui.shell import Shell
from reelwright.ui.tabs import compare, gallery, generate, models, queue, settings


def build_page(app: AppState) -> gr.Blocks:
    """Lays out the header and the tabs, and registers the API."""
    with gr.Blocks(
        title="Reelwright", analytics_enabled=False, fill_width=True, delete_cache=(3600, KEEP_SECONDS)
    ) as page:
        with gr.Row(elem_id="header"):
            gr.HTML(tag("div.rw-brand", tag("h1", "Reelwright"), tag("span", f"on {app.runner.machine.name}")))
            opener = restore.opener()
            if app.path_policy.is_remote:
                # Everyone logs in under one name, and Gradio's default would log all of them out.
                link = tag("a.rw-button", "Log out", href="logout?all_session=false")
                gr.HTML(link, apply_default_css=False, elem_id="log-out")
        shell = Shell(app, page)

        with shell.tab["generate"]:
            form = generate.build(shell, opener)

        with shell.tab["queue"]:
            queue.build(shell, form)

        with shell.tab["gallery"]:
            gallery.build(shell, form)

        with shell.tab["compare"]:
            compare.build(shell, form)

        with shell.tab["models"]:
            models.build(shell, form)

        with shell.tab["settings"]:
            settings.build(shell)

        api.build(app)
    return page
