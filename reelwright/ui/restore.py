"""Reads jobs that come from files: the header's "Open a file", and which of a job's inputs this user may see."""

from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

import gradio as gr

from reelwright.job.documents import blaming, read_document
from reelwright.job.files import jobs_in, parse_entry
from reelwright.job.options import INPUTS, Job
from reelwright.output import read_record, recorded_job
from reelwright.ui.app_state import AppState
from reelwright.ui.fields import label
from reelwright.ui.files import is_within, served, served_folder
from reelwright.ui.markup import join, tag
from reelwright.ui.style import script
from reelwright.wangp import is_wangp, read_jobs
from shared.errors import UserError
from shared.files import is_file
from shared.folders import data_folder


def opener() -> Any:
    """The header's "Open a file" button, which also receives files dropped anywhere on the page."""
    hint = tag("span.rw-note", "Drop a photo, a video, a batch or a settings file anywhere on the page, or ")
    controls = join([hint, tag("button.rw-button", "Open a file"), tag("input", type="file")])
    return gr.HTML(controls, js_on_load=script("opener"), apply_default_css=False, elem_id="opener", scale=2)


def permitted(app: AppState, job: Job) -> tuple[Job, list[str]]:
    """The job with copies of its inputs that the page may show, and a notice for each input that it may not.

    A dropped file may name any path, and the form would show that file. So a shared page keeps only uploads.
    """
    roots = served_folder(), app.queue.folder / "jobs", data_folder() / "imported"

    def may_show(path: str) -> bool:
        return not app.path_policy.is_remote or any(is_within(path, root) for root in roots)

    refused = []
    for key, value in job.given().items():
        if key in INPUTS and not all(map(may_show, [value] if isinstance(value, str) else value)):
            refused.append(key)
    notices = [f"{label(key)} is left empty: a shared page takes no paths on the server." for key in refused]

    def shown(path: str) -> str:
        if may_show(path):
            return served(path) if is_file(Path(path)) else path  # a copy, since the queue deletes its own
        name = PureWindowsPath(path).name
        notices.append(f'"{name}" must be uploaded or removed: a shared page takes no paths on the server.')
        return name

    return job.model_copy(update=dict.fromkeys(refused)).with_media(shown), notices


def read_dropped(path: Path, is_remote: bool, model_folders: Sequence[str] = ()) -> tuple[Job, list[str]]:
    """The first job in a video, a preset, a batch file or one of WanGP's files, and notices about it."""
    with blaming(Path(path.name)):
        if record := read_record(path):
            return recorded_job(record), []
        if path.suffix.lower() in (".json", ".toml"):
            document = read_document(path)
            if not is_wangp(document):
                return parse_entry(next(iter(jobs_in(document)), {}), path.parent), []
    items = read_jobs(path, look_around=not is_remote, model_folders=model_folders)
    first = next((item for item in items if item.job), None)
    if not first or not first.job:
        raise UserError(f'"{path.name}": {items[0].error if items else "It holds no job."}')
    notices = []
    if len(items) > 1:
        notices.append(f"It holds {len(items)} jobs, and this is {first.label}.")
    if first.error:
        notices.append(first.error)
    return first.job, [*notices, *first.notices]
