"""The Gallery tab. Its script does the work through `gallery/routes.py`; only what fills the form comes here."""

import gradio as gr
from PIL import Image

from reelwright.job.options import INPUTS, Job
from reelwright.job.shots import requests_of
from reelwright.job.values import SOURCE
from reelwright.output import read_job
from reelwright.ui.events import on
from reelwright.ui.files import scratch_folder
from reelwright.ui.form import Form, Updates
from reelwright.ui.gallery.actions import Gallery
from reelwright.ui.gallery.clip import Clip
from reelwright.ui.restore import permitted
from reelwright.ui.shell import Shell
from reelwright.ui.widget import widget
from shared.media.inputs import load_video


def build(shell: Shell, form: Form) -> None:
    """Lays out the tab."""
    app = shell.app
    view = widget("gallery", "gallery_grid", "gallery_viewer")

    def to_form(event: gr.EventData) -> Updates:
        clip = Gallery(app).clip(str(event.id))
        job = read_job(clip.file.path)
        job, notices = permitted(app, job if event.action == "reuse" else _what_follows(job))
        if event.action == "extend":
            job = job.model_copy(update={"continue_from": clip.file.location, "keep_source": True})
        elif event.action == "last-frame":
            job = job.model_copy(update={"image": _last_frame(clip, job.fps or 16)})
        return form.fill(job, notices) | shell.go_to("generate")

    on(view.click, to_form, None, [*form.outputs, shell.tabs])


def _what_follows(job: Job) -> Job:
    """The options for a clip that follows this job's: those of its last shot, without inputs or seed."""
    last = requests_of(job)[-1]
    options = last.options | {"loras": [lora for layer in last.loras for lora in layer]}
    dropped = (*INPUTS, "seed", "strength", "keep_source", *(["audio"] if job.audio == SOURCE else []))
    return Job.parse({key: value for key, value in options.items() if key not in dropped})


def _last_frame(clip: Clip, fps: int) -> str:
    """Saves the clip's last frame where the page may serve it, and returns the path."""
    path = scratch_folder() / "last-frame.png"
    Image.fromarray(load_video(clip.file.path, fps, limit=1, from_end=True)[0]).save(path)
    return str(path)
