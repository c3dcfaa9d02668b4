"""Dropping a video or a settings file on the page fills the form."""

from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

import gradio as gr

from reelwright.comfyui import Offer, read_offer
from reelwright.job.documents import blaming, read_document
from reelwright.job.files import parse_entry
from reelwright.job.options import INPUTS, Job
from reelwright.output import read_record, recorded_job
from reelwright.ui.app_state import AppState
from reelwright.ui.events import on
from reelwright.ui.fields import as_text, label
from reelwright.ui.files import is_within, naming_uploads, served, served_folder
from reelwright.ui.form import Form, Updates
from reelwright.ui.markup import join, tag
from reelwright.wangp import is_wangp, read_jobs
from shared.errors import UserError
from shared.folders import data_folder

_DROPS = """
const input = element.querySelector('input');
const send = async (file) => { if (file) trigger('upload', {path: (await upload(file)).path}); };
const isOurs = (event) => event.dataTransfer.types.includes('Files') && !event.target.closest('.rw-input');
element.querySelector('button').addEventListener('click', () => input.click());
input.addEventListener('change', async () => { await send(input.files[0]); input.value = ''; });
document.addEventListener('dragover', (event) => { if (isOurs(event)) event.preventDefault(); });
document.addEventListener('drop', (event) => {
    if (isOurs(event)) { event.preventDefault(); send(event.dataTransfer.files[0]); }
});
"""


def opener() -> Any:
    """The header's "Open a file" button, which also receives files dropped anywhere on the page."""
    hint = tag("span.rw-note", "Drop a video, or a WanGP or ComfyUI file, on the page to restore its settings, or ")
    controls = join([hint, tag("button.rw-button", "Open a file"), tag("input", type="file")])
    return gr.HTML(controls, js_on_load=_DROPS, apply_default_css=False, elem_id="opener", scale=2)


def connect(app: AppState, opener: Any, form: Form, tabs: Any) -> None:
    """Fills the form from each file that the opener receives."""

    def restore(event: gr.EventData) -> dict[Any, Any]:
        if not is_within(event.path, served_folder()):
            raise UserError("The file was not uploaded. Drop it on the page again.")
        path = Path(event.path)
        return restored(app, form, path) | {tabs: gr.Tabs(selected="generate")}

    on(opener.upload, restore, None, [*form.outputs, tabs])


def restored(app: AppState, form: Form, path: Path) -> Updates:
    """Updates that show a dropped file's job in the form."""
    with naming_uploads():
        with blaming(Path(path.name)):
            offer = read_offer(path)
        if offer:
            return _offered(form, path, offer)
        job, notices = read_dropped(path, app.path_policy.is_remote, app.settings.model_folders)
    job, omissions = permitted(app, job)
    updates = form.fill(job, [f'Restored from "{path.name}".', *omissions, *notices])
    if not job.prompt:  # a preset or a set of LoRAs, meant for the prompt that is there
        del updates[form.fields["prompt"]]
    return updates


def _offered(form: Form, path: Path, offer: Offer) -> Updates:
    """Updates that show a ComfyUI workflow's plain values, and leave the other controls as they are."""
    updates = {form.fields[key]: as_text(key, value) for key, value in offer.job.given().items()}
    return updates | form.revised([f'"{path.name}": {offer.notice}'])


def permitted(app: AppState, job: Job) -> tuple[Job, list[str]]:
    """The job without the inputs that this user may not see, and a notice for each.

    A dropped file may name any path, and the form would show that file. So a shared page keeps only uploads.
    """
    roots = served_folder(), app.queue.folder / "jobs", data_folder() / "imported"

    def is_upload(path: str) -> bool:
        return any(is_within(path, root) for root in roots)

    refused = []
    for key, value in job.given().items():
        if app.path_policy.is_remote and key in INPUTS:
            paths = [value] if isinstance(value, str) else value
            if not all(map(is_upload, paths)):
                refused.append(key)
    notices = [f"{label(key)} is left empty: a shared page takes no paths on the server." for key in refused]

    def usable(path: str) -> str:
        """What to show of a path that appears as text: that of `audio`, or one in a shot."""
        if is_upload(path) and Path(path).is_file():
            return served(path)  # a copy, since the queue deletes its own
        if not app.path_policy.is_remote:
            return path
        name = PureWindowsPath(path).name
        notices.append(f'"{name}" must be uploaded or removed: a shared page takes no paths on the server.')
        return name

    typed = Job.model_construct(audio=job.audio, shots=job.shots).with_media(usable)
    return job.model_copy(update=dict.fromkeys(refused) | {"audio": typed.audio, "shots": typed.shots}), notices


def read_dropped(path: Path, is_remote: bool, model_folders: Sequence[str] = ()) -> tuple[Job, list[str]]:
    """The first job in a video, a preset or one of WanGP's files, and notices about it."""
    with blaming(Path(path.name)):
        if record := read_record(path):
            return recorded_job(record), []
        if path.suffix.lower() in (".json", ".toml"):
            document = read_document(path)
            if not is_wangp(document):
                return parse_entry(document, path.parent), []
    items = read_jobs(path, look_around=not is_remote, model_folders=model_folders)
    first = next((item for item in items if item.job), None)
    if not first or not first.job:
        raise UserError(f'"{path.name}": {items[0].error}')
    notices = []
    if len(items) > 1:
        notices.append(f"It holds {len(items)} jobs, and this is {first.label}. `reelwright batch` runs them all.")
    if first.error:
        notices.append(first.error)
    return first.job, [*notices, *first.notices]
