"""The form as the other tabs see it. They send it jobs and read its job through two hidden Gradio components."""

import json
import secrets
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import gradio as gr
from PIL import Image

from models.family import Traits
from reelwright.job.options import INPUTS, Job
from reelwright.output import read_job, read_record
from reelwright.ui.app_state import AppState
from reelwright.ui.files import USUAL_FPS, scratch_folder, served
from reelwright.ui.form.actions import Action
from reelwright.ui.form.reading import Reading
from reelwright.ui.form.session import Session
from reelwright.ui.restore import permitted
from reelwright.ui.widget import widget
from shared.errors import UserError
from shared.media.inputs import load_video

Updates = dict[Any, Any]  # values by component, as Gradio passes and takes them

_PASS_ON = "watch('value', () => document.dispatchEvent(new CustomEvent('rw-form-action', {detail: props.value})));"
_KEEP_UP = """document.addEventListener('rw-form-session', (event) => { props.value = event.detail; });
document.dispatchEvent(new Event('rw-form-wanted'));"""


class Form:
    """Lays out the form. A handler that changes it needs `outputs`, and one that reads it needs `inputs`."""

    def __init__(self, app: AppState) -> None:
        self._app = app
        widget("form", "form_morph", "form_picker")
        hidden = {"value": "", "html_template": "<i></i>", "elem_classes": "rwf-bridge"}
        self._inbox = gr.HTML(js_on_load=_PASS_ON, **hidden)
        self._outbox = gr.HTML(js_on_load=_KEEP_UP, **hidden)
        self.inputs = {self._outbox}
        self.outputs = [self._inbox]

    def read(self, values: Updates) -> Job:
        """The job in view. Of several prompts or seeds, it has the first."""
        reading = self._reading(values)
        if missing := reading.missing_input():
            raise UserError(missing)
        return reading.first_job()

    def traits(self, values: Updates) -> Traits | None:
        """The traits of the model in view, or None if it cannot be found."""
        return self._reading(values).traits

    def fill(self, job: Job, notices: Iterable[str] = (), editing: int | None = None) -> Updates:
        """Shows a whole job, or with `editing` that of a queue entry, which saving then replaces."""
        job, omissions = permitted(self._app, job)
        action = Action(do="edit" if editing else "load", row=editing or 0, notices=[*notices, *omissions])
        return self._send(action, job)

    def follow(self, video: Path, how: Literal["extend", "last-frame"]) -> Updates:
        """Starts a job that extends a video, or that starts from its last frame. The video need not be one of ours."""
        recorded = read_job(video) if read_record(video) else Job()
        job, _ = permitted(self._app, recorded)  # its own inputs are not passed on
        if how == "last-frame":
            key, path = "image", _last_frame(video, job.fps or USUAL_FPS)
        elif not video.is_dir():
            key, path = "continue_from", served(video)
        elif self._app.path_policy.is_remote:
            raise UserError("A shared page cannot extend a folder of frames. Take its last frame instead.")
        else:
            key, path = "continue_from", str(video)
        return self._send(Action(do="load-next", key=key), job.model_copy(update=dict.fromkeys(INPUTS) | {key: path}))

    def choose(self, key: Literal["model", "preset"], name: str) -> Updates:
        """Chooses a model or a preset, as its list on the form would."""
        return self._send(Action(do=key, value=name))

    def drop(self, path: str) -> Updates:
        """Gives the form a file that was uploaded."""
        return self._send(Action(do="drop", value=path))

    def _reading(self, values: Updates) -> Reading:
        session = Session.model_validate_json(values[self._outbox] or "{}")
        return Reading(self._app, session.replayed(self._app).state)

    def _send(self, action: Action, job: Job | None = None) -> Updates:
        if job:
            action.value = json.dumps(job.given())
        message = action.model_dump() | {"nonce": secrets.token_hex(4)}  # Gradio passes on only a value that differs
        return {self._inbox: json.dumps(message).replace("<", "\\u003c")}


def _last_frame(video: Path, fps: int) -> str:
    """Saves the video's last frame where the page may serve it, and returns the path."""
    path = scratch_folder() / "last-frame.png"
    Image.fromarray(load_video(video, fps, limit=1, from_end=True)[0]).save(path)
    return str(path)
