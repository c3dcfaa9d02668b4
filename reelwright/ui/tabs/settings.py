"""The Settings tab, and the doctor's table. Each setting is saved as it is changed."""

from typing import Any

import gradio as gr

from reelwright.catalogue.downloads import folder_change_notice
from reelwright.doctor import HEADINGS, read_report, run_trials
from reelwright.job.settings import Settings
from reelwright.job.values import PRECISIONS
from reelwright.ui import markup
from reelwright.ui.app_state import AppState
from reelwright.ui.events import on, panel, toast
from shared.attention.modes import mode_names
from shared.errors import UserError
from shared.folders import data_folder
from shared.monitor import Monitor


def build(app: AppState, opened: Any) -> None:
    """Lays out the tab. `opened` is the event of selecting it."""
    with gr.Row():
        with gr.Column(scale=1, min_width=440):
            warning = panel(elem_id="warning", elem_classes="rw-optional")
            fields = _fields(may_name_folders=not app.path_policy.is_remote)
            panel(markup.notes([f"Changes are saved at once. Models, caches and the queue are in {data_folder()}."]))
        with gr.Column(scale=2, min_width=480):
            measure = gr.Button("Measure the attention modes on this machine", size="md")
            doctor = panel(elem_id="doctor")

    def table() -> str:
        report = read_report(app.runner.machine)
        rows = markup.table([HEADINGS, *report.table()])
        return markup.join([markup.tag("p", report.summary()), rows, markup.notes([report.software()])])

    def diagnosis() -> dict[Any, Any]:
        return {doctor: table(), warning: markup.error(app.settings_problem())}

    def show() -> dict[Any, Any]:
        return {field: _text(app.settings, key) for key, field in fields.items()} | diagnosis()

    def try_again(progress: gr.Progress = gr.Progress()) -> dict[Any, Any]:  # noqa: B008
        if app.queue.entries("running"):
            raise UserError("A job is using the card, which would spoil the figures. Pause the queue and let it end.")
        monitor = Monitor(on_progress=lambda stage, done, total: progress((done, total), stage), on_notice=toast)
        run_trials(app.runner.machine, monitor, again=True)
        return diagnosis()

    for key, field in fields.items():

        def save(text: str, key: str = key) -> Any:
            if text.strip() == _text(app.settings, key):
                return gr.skip()
            value = [line for line in text.splitlines() if line.strip()] if key == "model_folders" else text.strip()
            old_downloads = app.settings.downloads
            app.change_settings(**{key: value or Settings.model_fields[key].get_default()})
            toast(f"Saved. {fields[key].label}: {_text(app.settings, key) or 'the default'}")
            if notice := folder_change_notice(old_downloads, app.settings.downloads):
                toast(notice)
            return diagnosis()

        edited = [field.blur, field.submit] if isinstance(field, gr.Textbox) else field.input
        on(edited, save, field, [doctor, warning], concurrency_limit=1, concurrency_id="settings")
    on(opened, show, None, [*fields.values(), doctor, warning])
    one_at_a_time = {"trigger_mode": "once", "concurrency_limit": 1}
    on(
        measure.click,
        try_again,
        None,
        [doctor, warning],
        show_progress="full",
        show_progress_on=doctor,
        **one_at_a_time,
    )


def _fields(may_name_folders: bool) -> dict[str, Any]:
    """Lays out the controls, and returns them by the name of their setting."""
    with gr.Row():
        fields = {
            "attention": gr.Dropdown(mode_names(), label="Attention mode", info="auto takes the fastest that works."),
            "precision": gr.Dropdown(PRECISIONS, label="Precision", info="auto follows the card and the job."),
        }
    with gr.Row():
        for key in ("vram", "ram"):
            fields[key] = gr.Textbox(label=f"{key.upper()} limit in GiB", placeholder="All that is free", max_lines=1)
    with gr.Row():
        fields["offload"] = gr.Dropdown(["auto", "off", "mmgp"], label="Offload", info="For models that do not fit.")
        fields["graphs"] = gr.Dropdown(["auto", "on", "off"], label="CUDA graphs", info="They speed up small jobs.")
    fields["output_dir"] = gr.Textbox(label="Output folder", max_lines=1, interactive=may_name_folders)
    fields["download_dir"] = gr.Textbox(
        label="Download folder", placeholder="In the data folder", max_lines=1, interactive=may_name_folders
    )
    fields["model_folders"] = gr.Textbox(
        label="Model folders",
        info="ComfyUI or WanGP installs to search for models and LoRAs, one on each line.",
        lines=2,
        interactive=may_name_folders,
    )
    return fields


def _text(settings: Settings, key: str) -> str:
    """A setting as its control shows it."""
    value = getattr(settings, key)
    if isinstance(value, tuple):
        return "\n".join(value)
    if isinstance(value, float):
        return f"{value:g}"
    return "" if value is None else str(value)
