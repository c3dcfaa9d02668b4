"""The Models tab, and the first start's offer to use an existing ComfyUI or WanGP folder."""

from typing import Any

import gradio as gr

from reelwright.ui.events import follow, on, panel, toast
from reelwright.ui.form import Form
from reelwright.ui.models import views
from reelwright.ui.models.installs import find_installs
from reelwright.ui.models.manager import ModelManager
from reelwright.ui.question import question_panel
from reelwright.ui.shell import Shell


def build(shell: Shell, form: Form) -> None:
    """Lays out the tab."""
    manager = ModelManager(shell.app)
    changes = gr.State(0)  # counting them refreshes the view at once, not at the next tick
    with gr.Row():
        with gr.Column(scale=3, min_width=340):
            catalogue = panel("Looking at the disk…", elem_id="catalogue")
        with gr.Column(scale=2, min_width=300, elem_id="own-files"):
            folders = panel(elem_id="folders")
            with gr.Row(equal_height=True, visible=not manager.is_remote):
                typed = gr.Textbox(label="Model folder", placeholder="Path of a folder", container=False, max_lines=1)
                add = gr.Button("Add folder", size="md", scale=0, min_width=120)
            files = panel(elem_id="files")
    tray = panel(elem_id="tray", elem_classes="rw-optional")
    question = question_panel()

    questions = {
        "ask-remove": lambda name: views.removal_question(manager.item(name), manager.removal(name)),
        "ask-delete-preset": lambda name: views.preset_question(manager.item(name)),
        "ask-licence": lambda name: views.licence_question(manager.item(name), manager.is_remote),
    }
    actions = {
        "download": manager.download,
        "cancel": manager.cancel,
        "dismiss": manager.dismiss,
        "remove": manager.remove,
        "delete-preset": manager.delete_preset,
        "accept-licence": manager.accept_licence,
        "drop-folder": manager.drop_folder,
        "close": lambda _: None,
    }

    def act(count: int, event: gr.EventData) -> Any:
        if event.action in questions:
            return {question: questions[event.action](str(event.id))}
        if event.action not in actions:
            return gr.skip()
        actions[event.action](str(event.id))
        return {question: "", changes: count + 1}

    def use(event: gr.EventData) -> Any:
        if event.action not in ("use-model", "use-preset"):
            return gr.skip()
        return form.choose(event.action.removeprefix("use-"), str(event.id)) | shell.go_to("generate")

    def add_folder(path: str, count: int) -> dict[Any, Any]:
        toast(views.found_in(manager.add_folder(path)))
        return {typed: "", changes: count + 1, shell.banner: ""}

    def look_again(count: int) -> int:
        manager.refresh()
        return count + 1

    def view() -> list[Any]:
        return [views.catalogue(manager), views.folders(manager), views.files(manager), views.tray(manager)]

    on([catalogue.click, folders.click, tray.click, question.click], act, changes, [question, changes])
    on([catalogue.click, files.click], use, None, [*form.outputs, shell.tabs])
    on([add.click, typed.submit], add_folder, [typed, changes], [typed, changes, shell.banner], trigger_mode="once")
    on(shell.opened("models"), look_again, changes, changes)
    follow([shell.ticks_of("models"), changes.change], view, [catalogue, folders, files, tray])
    _offer_installs(shell, manager)


def _offer_installs(shell: Shell, manager: ModelManager) -> None:
    """Shows the offer above the tabs until the model folders have been set, if only to none."""
    app = shell.app

    def offer() -> str:
        if manager.is_remote or "model_folders" in app.settings.model_fields_set:
            return ""
        return views.welcome([str(path) for path in find_installs()])

    def answer(event: gr.EventData) -> dict[Any, Any]:
        if event.action == "decline":
            app.change_settings(model_folders=app.settings.model_folders)
            return {shell.banner: ""}
        if event.action == "add-folder":
            toast(views.found_in(manager.add_folder(str(event.id))))
        return {shell.banner: ""} | shell.go_to("models")

    on(shell.load, offer, None, shell.banner)
    on(shell.banner.click, answer, None, [shell.banner, shell.tabs])
