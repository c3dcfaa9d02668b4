"""The form on the Generate tab."""

import secrets
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import gradio as gr

from reelwright.catalogue.definition import read_definitions
from reelwright.catalogue.library import open_library
from reelwright.catalogue.local_files import loras_folder
from reelwright.catalogue.model import DEMO, Model, default_model, find_model
from reelwright.job.files import asked_for, preset_files
from reelwright.job.options import INPUTS, Job
from reelwright.job.paths import unquoted
from reelwright.job.values import SOURCE
from reelwright.ui.app_state import AppState
from reelwright.ui.events import on, panel
from reelwright.ui.fields import as_text, as_value, label, media_field, option_field
from reelwright.ui.files import is_within, served, served_folder
from reelwright.ui.finishing_list import METHOD_KEYS, listed_methods
from reelwright.ui.lora_rows import LoraRows
from reelwright.ui.markup import notes
from shared.errors import UserError
from shared.media.sound_check import has_sound

EXAMPLE = "a red circle moving left"
BASICS = (
    ("size", "frames", "seconds", "steps", "seed"),
    ("guidance", "guidance_low", "sampler"),
    ("negative_prompt",),
)
_FINISHING = ("output_fps", "interpolator"), ("output_size", "upscaler"), ("audio", "metadata")
_VIDEOS = ("video", "continue_from", "control_video")
_EXPERT_KEYS = ("guidance_low", "boundary")  # shown only for a model with two experts
_NEEDS_INPUT = {"strength": "video", "control_scale": "control_video"}  # shown only with that input

# Waits for changes to stop, so that typing, or filling many controls at once, asks for only one plan.
_DEBOUNCE = """let timer;
document.addEventListener('rw-changed', () => {
    clearTimeout(timer);
    timer = setTimeout(() => trigger('input'), 300);
});"""
_CHANGED = "() => { document.dispatchEvent(new Event('rw-changed')); }"

Updates = dict[Any, Any]  # values by component, as Gradio passes and takes them


class Form:
    """The controls for one job. `read` turns them into a `Job`, and `fill` shows a `Job` in them."""

    def __init__(self, app: AppState) -> None:
        self._app = app
        self.fields: dict[str, Any] = {}
        self._lay_out_essentials()
        self.editing = gr.State(None)  # the queued job that the form would replace
        self.revision = gr.State("")  # changes on each `fill`, because controls in a closed accordion send no event
        with gr.Row():
            self.submit = gr.Button("Generate", variant="primary", scale=3, elem_id="generate")
            self.reset = gr.Button("Reset", min_width=120)
        self.plan = gr.HTML(js_on_load=_DEBOUNCE, apply_default_css=False, elem_id="plan")
        self.report = panel(elem_id="report")  # says what was restored
        self._lay_out_the_rest()
        self.inputs = {*self.fields.values(), *self._loras.inputs}
        controls = [self.editing, self.revision, self.submit, self.reset, self.report]
        self.outputs = [*self.fields.values(), *self._loras.outputs, *controls]

    def connect(self, load: Any, plan: Callable[[Updates], str], also_replan: Any) -> None:
        """Connects the form's events. `plan` gives the plan's HTML after each change, and after `also_replan`."""
        changes = [also_replan, self.revision.change, *(field.change for field in self.inputs)]
        gr.on(changes, None, js=_CHANGED)
        on([load, self.plan.input], plan, self.inputs, self.plan, trigger_mode="always_last")
        model = self.fields["model"]
        preset = self.fields["preset"]
        on([load, model.change, self.revision.change], self._adapt, [model, preset], self.outputs)
        on(preset.select, self._choose_preset, preset, self.outputs)
        on(self._track.upload, lambda path: str(path), self._track, self.fields["audio"])
        on(self.reset.click, lambda model: self.fill(Job(model=model or None)), model, self.outputs)

    def read(self, values: Updates) -> Job:
        """The job to run. Unless the form or a preset says otherwise, it keeps the sound of its input videos."""
        job = self.read_as_typed(values)
        is_open = not job.audio and "audio" not in self._preset(values[self.fields["preset"]])
        return job.model_copy(update={"audio": SOURCE}) if is_open and _may_have_sound(job) else job

    def read_as_typed(self, values: Updates) -> Job:
        """The job in the form, without the options that the chosen model hides."""
        given = {key: as_value(key, values[field]) for key, field in self.fields.items()}
        hidden = self.hidden(given["model"])
        given["loras"] = self._loras.read(values) or None
        return Job.parse({key: value for key, value in given.items() if key not in hidden})

    def fill(self, job: Job, notices: Iterable[str] = (), editing: int | None = None) -> Updates:
        """Updates that show the job. The caller must have checked that this user may see its images and videos."""
        given = job.given()
        report = list(notices)
        updates: Updates = {field: as_text(key, given.get(key)) for key, field in self.fields.items()}
        if not job.model:
            del updates[self.fields["model"]]
        for key in INPUTS:
            paths = [given[key]] if isinstance(given.get(key), str) else given.get(key, [])
            files = [served(path) for path in paths if Path(path).is_file()]
            if len(files) < len(paths):
                report.append(f"{label(key)} is left empty: its file is not there.")
            if not files:
                updates[self.fields[key]] = None
            else:
                updates[self.fields[key]] = files if key == "reference_images" else files[0]
        return updates | self._loras.fill(job.loras or ()) | self.mode(editing) | self.revised(report)

    def mode(self, editing: int | None) -> Updates:
        """Updates that switch the buttons between making a new job and editing a queued one."""
        return {
            self.editing: editing,
            self.submit: f"Save job {editing}" if editing else "Generate",
            self.reset: "Stop editing" if editing else "Reset",
        }

    def revised(self, report: Iterable[str]) -> Updates:
        """Updates that show a report under the form, and make it adapt and plan again."""
        return {self.revision: secrets.token_hex(4), self.report: notes(report)}

    def _lay_out_essentials(self) -> None:
        first = default_model(self._app.runner.machine.device)
        with gr.Row():
            self.fields["model"] = gr.Dropdown(
                self._models(), value=first, label="Model", allow_custom_value=True, scale=3
            )
            self.fields["preset"] = gr.Dropdown(_presets(), value="", label="Preset", allow_custom_value=True)
        self.fields["prompt"] = gr.Textbox(
            EXAMPLE if first == DEMO else "", label="Prompt", placeholder="What the video shows", lines=3, max_lines=8
        )
        with gr.Row():
            self.fields |= {key: media_field(key) for key in INPUTS}

    def _lay_out_the_rest(self) -> None:
        with gr.Accordion("Size, length and sampling", open=False):
            for keys in BASICS:
                with gr.Row():
                    self.fields |= {key: option_field(key) for key in keys}
        with gr.Accordion("Sound, frame rate and delivered size", open=False):
            for pair in _FINISHING:
                with gr.Row():
                    self.fields |= {key: option_field(key) for key in pair}
            self._track = gr.UploadButton("Upload a sound track", size="md", elem_id="track")
        with gr.Accordion("LoRAs", open=False):
            self._loras = LoraRows(self._app)
            panel(notes([f"Put LoRA files in {loras_folder()}, or name a model folder in Settings."]))
        with gr.Accordion("Advanced", open=False), gr.Row(elem_id="advanced"):
            self.fields |= {key: option_field(key) for key in Job.model_fields if key not in [*self.fields, "loras"]}

    def _models(self) -> list[tuple[str, str]]:
        """The catalogue's models and, unless the page is shared, the checkpoints in the model folders."""
        choices = [(definition.name, id) for id, definition in read_definitions().items()]
        if not self._app.path_policy.is_remote:
            library = open_library(self._app.settings.model_folders, self._app.settings.downloads)
            choices += [(path.name, str(path)) for path in library.checkpoints()]
        return choices

    def _model(self, name: str | None) -> Model | None:
        """The model with this name, or None for a bad name, which the plan explains."""
        with suppress(UserError):
            name = unquoted(name or "")
            if name and self._app.path_policy.allows_model(name):
                return find_model(name, self._app.settings)
        return None

    def hidden(self, name: str | None) -> set[str]:
        """The keys that this model has no use for."""
        model = self._model(name)
        hidden = set(INPUTS) - set(model.definition.inputs if model else ())
        hidden |= {key for key, input in _NEEDS_INPUT.items() if input in hidden}
        if not (model and model.definition.has_two_experts):
            hidden.update(_EXPERT_KEYS)
        return hidden

    def _preset(self, name: str | None) -> dict[str, Any]:
        """The options of this preset, or of several like "draft + portrait". A bad name has none."""
        with suppress(UserError):
            job = Job.parse({"preset": as_value("preset", name)})
            if all(map(self._app.path_policy.allows_preset, job.presets)):
                return {key: value for key, value in asked_for(job).items() if key != "preset"}
        return {}

    def _adapt(self, name: str | None, preset: str | None) -> Updates:
        """Shows the controls that the model takes, with its defaults in the blank ones."""
        model = self._model(name)
        hidden = self.hidden(name)
        model_defaults = model.definition.defaults.given() if model else {}
        defaults = {"seed": "random"} | model_defaults | self._preset(preset)
        updates = {field: gr.update(visible=key not in hidden) for key, field in self.fields.items()}
        for key, field in self.fields.items():
            if isinstance(field, gr.Textbox) and key != "prompt":
                updates[field]["placeholder"] = as_text(key, defaults.get(key))
        updates[self.fields["model"]] = gr.update(choices=self._models())
        updates[self.fields["preset"]] = gr.update(choices=_presets())
        for key in METHOD_KEYS:
            updates[self.fields[key]] = gr.update(choices=[("Default", ""), *listed_methods(key, self._app.settings)])
        return updates | self._loras.adapt()

    def _choose_preset(self, name: str | None) -> Updates:
        """Blanks the controls that the preset sets, because they would override it."""
        given = self._preset(name)
        updates = {field: None if key in INPUTS else "" for key, field in self.fields.items() if key in given}
        updates |= {self.fields[key]: given[key] for key in ("model", "prompt") if key in given}
        if "loras" in given:
            updates |= self._loras.fill(())
        return updates | self.revised(())


def _may_have_sound(job: Job) -> bool:
    """Whether an input video has sound. A path that was typed into a shot is not opened before it has been allowed."""
    videos = [getattr(part, key) for part in (job, *(job.shots or ())) for key in _VIDEOS if getattr(part, key)]
    with suppress(UserError):  # the plan explains a bad file
        return any(not is_within(video, served_folder()) or has_sound(Path(video)) for video in videos)
    return False


def _presets() -> list[tuple[str, str]]:
    return [("None", ""), *((name, name) for name in preset_files())]
