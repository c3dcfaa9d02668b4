"""The Settings tab: the settings, each saved as it is changed, the doctor's table, and the benchmark."""

from functools import partial
from typing import Any

import gradio as gr

from reelwright.catalogue.downloads import folder_change_notice
from reelwright.doctor import HEADINGS, read_report
from reelwright.job.settings import Settings
from reelwright.job.values import PRECISIONS
from reelwright.ui import markup
from reelwright.ui.activity import activity_card
from reelwright.ui.app_state import AppState
from reelwright.ui.events import follow, on, panel, toast
from reelwright.ui.markup import tag
from reelwright.ui.measuring import Measurer
from reelwright.ui.shell import Shell
from reelwright.ui.wording import on_page
from shared.attention.modes import mode_names
from shared.folders import data_folder


def build(shell: Shell) -> None:
    """Lays out the tab."""
    with gr.Row():
        with gr.Column(scale=2, min_width=300):
            _settings(shell)
        with gr.Column(scale=3, min_width=340):
            _measurements(shell)


def _settings(shell: Shell) -> None:
    app = shell.app
    is_remote = app.path_policy.is_remote
    panel(tag("h2.rw-heading", "For all jobs"))
    warning = panel(elem_id="warning", elem_classes="rw-optional")
    fields = _fields(may_name_folders=not is_remote)
    # What each field was last given. Only a field that differs from it was edited: another may just be out of date.
    given = {key: gr.Textbox(visible=False) for key in fields}
    where = f"Model folders are on the Models tab. Caches and the queue are in {data_folder()}."
    panel(markup.notes(["Changes are saved at once.", "A shared page shows no folders." if is_remote else where]))

    def show(*keys: str) -> dict[Any, Any]:
        texts = {control[key]: _text(app.settings, key) for key in keys for control in (fields, given)}
        problem = app.path_policy.worded(app.settings_problem() or "")
        return texts | {warning: markup.error(on_page(problem))}

    def save(key: str, text: str | None, given_text: str | None) -> dict[Any, Any]:
        text = (text or "").strip()
        if text not in (given_text or "", _text(app.settings, key)):
            old_downloads = app.settings.downloads
            app.change_settings(**{key: text or Settings.model_fields[key].get_default()})
            toast(f"Saved. {fields[key].label}: {_text(app.settings, key) or 'the default'}")
            if notice := folder_change_notice(old_downloads, app.settings.downloads):
                toast(notice)
        return show(key)

    for key, field in fields.items():
        edited = [field.blur, field.submit] if isinstance(field, gr.Textbox) else field.input
        in_turn = {"concurrency_limit": 1, "concurrency_id": "settings"}
        on(edited, partial(save, key), [field, given[key]], [field, given[key], warning], **in_turn)
    on(shell.opened("settings"), lambda: show(*fields), None, [*fields.values(), *given.values(), warning])


def _fields(may_name_folders: bool) -> dict[str, Any]:
    """Lays out the controls, and returns them by the name of their setting."""

    def dropdown(choices: list[str], label: str, info: str) -> Any:
        return gr.Dropdown(choices, value=None, label=label, info=info, min_width=140, interactive=True)

    fields = {}
    with gr.Row():
        fields["attention"] = dropdown(mode_names(), "Attention mode", "auto takes the fastest that works.")
        fields["precision"] = dropdown(PRECISIONS, "Precision", "auto follows the card and the job.")
    with gr.Row():
        for key in ("vram", "ram"):
            label = f"{key.upper()} limit in GiB"
            fields[key] = gr.Textbox(label=label, placeholder="All that is free", max_lines=1, min_width=140)
    with gr.Row():
        fields["offload"] = dropdown(["auto", "off", "mmgp"], "Offload", "For models that do not fit.")
        fields["graphs"] = dropdown(["auto", "on", "off"], "CUDA graphs", "They speed up small jobs.")
    if may_name_folders:
        fields["output_dir"] = gr.Textbox(label="Output folder", max_lines=1)
        fields["download_dir"] = gr.Textbox(label="Download folder", placeholder="In the data folder", max_lines=1)
    return fields


def _text(settings: Settings, key: str) -> str:
    """A setting as its control shows it."""
    value = getattr(settings, key)
    if isinstance(value, float):
        return f"{value:g}"
    return "" if value is None else str(value)


def _measurements(shell: Shell) -> None:
    measurer = Measurer(shell.app)
    hint = "A measurement needs no download. It lets the running job end first, and the queue waits until it is done."
    panel(markup.join([tag("h2.rw-heading", "This machine"), markup.notes([hint])]))
    with gr.Row():
        bench = gr.Button("Run the benchmark", size="md", min_width=220)
        trials = gr.Button("Measure the attention modes", size="md", min_width=220)
    progress = panel(elem_id="measuring", elem_classes="rw-optional")
    report = gr.Markdown(elem_id="bench", buttons=["copy"], container=True, visible=False)
    doctor = panel(elem_id="doctor")

    def view() -> list[Any]:
        activity = measurer.activity
        card = activity_card(activity, "") if activity and (activity.is_running or activity.error) else ""
        return [card, gr.update(value=measurer.report, visible=bool(measurer.report)), _diagnosis(shell.app)]

    on(bench.click, measurer.start_bench, trigger_mode="once")
    on(trials.click, measurer.start_trials, trigger_mode="once")
    on(progress.click, measurer.stop)
    follow([shell.opened("settings"), shell.ticks_of("settings")], view, [progress, report, doctor])


def _diagnosis(app: AppState) -> str:
    report = read_report(app.runner.machine)
    table = [[*cells, app.path_policy.worded(note)] for *cells, note in report.table()]
    columns = [column for column in zip(HEADINGS, *table, strict=True) if any(column[1:])]
    rows = markup.table(list(zip(*columns, strict=True)))
    return markup.join([tag("p", report.summary()), rows, markup.notes([report.software()])])
