"""A prompt, a model and a player."""

import gradio as gr

from reelwright.catalogue import DEMO, default_model, find_model
from reelwright.definition import read_definitions
from reelwright.job import Job
from reelwright.runner import Runner
from reelwright.settings import Settings, save_settings
from shared.attention.modes import mode_names
from shared.errors import UserError
from shared.monitor import Monitor

EXAMPLE = "a red circle moving left"


def build_page(runner: Runner) -> gr.Blocks:
    # Messages go to text boxes, because Gradio's toasts and Markdown would render HTML from a prompt.
    def generate(prompt: str, model: str, progress: gr.Progress = gr.Progress()) -> tuple[str | None, str]:  # noqa: B008
        monitor = Monitor(on_progress=lambda stage, done, total: progress((done, total), desc=stage))
        try:
            result = runner.generate(Job.parse({"prompt": prompt, "model": model}), monitor)
        except UserError as error:
            return None, "\n".join([f"Error: {error}", *monitor.notices])
        summary = f"Saved as {result.output} ({result.seconds['total']:.0f} s, attention {result.attention})."
        # Serving a copy keeps the output folder, and whatever else lies in it, private.
        return player.move_resource_to_block_cache(result.output), "\n".join([*result.notices, summary])

    def describe(model: str) -> str:
        found = find_model(model)
        return found.download_notice() or found.definition.notice or ""

    def save_attention(mode: str) -> str:
        try:
            save_settings(attention=mode)
        except UserError as error:
            return f"Error: {error}"
        runner.settings = runner.settings.changed(attention=mode)
        return f"Saved: attention {mode}."

    first = default_model(runner.machine.device)
    choices = [(definition.name, id) for id, definition in read_definitions().items()]
    with gr.Blocks(title="Reelwright", analytics_enabled=False, delete_cache=(3600, 86400)) as page:
        gr.Markdown("# Reelwright")
        with gr.Tab("Generate"), gr.Row():
            with gr.Column():
                prompt = gr.Textbox(EXAMPLE if first == DEMO else "", label="Prompt", lines=3)
                model = gr.Dropdown(choices, value=first, label="Model")
                start = gr.Button("Generate", variant="primary")
                notices = gr.Textbox(label="Notices", lines=4, interactive=False)
            player = gr.Video(label="Video", interactive=False, autoplay=True, loop=True, height=440)
        with gr.Tab("Settings"):
            attention = gr.Radio(mode_names(), label="Attention mode", info="auto picks the best one for this machine.")
            status = gr.Textbox(label="Status", interactive=False)
        start.click(generate, [prompt, model], [player, notices], api_name="generate", show_progress_on=player)
        gr.on([page.load, model.change], describe, model, notices, api_name="describe")
        page.load(lambda: runner.settings.attention, None, attention, api_name="attention")
        attention.input(save_attention, attention, status, api_name="save_attention")
    return page


def serve(settings: Settings, port: int) -> None:
    page = build_page(Runner(settings))
    theme = gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["monospace"])  # no fonts from the web
    try:
        page.launch(
            server_name="127.0.0.1", server_port=port, share=False, show_error=True, theme=theme, footer_links=[]
        )
    except OSError as error:
        raise UserError(f"Port {port} is in use or not allowed. Choose another with --server-port.") from error
