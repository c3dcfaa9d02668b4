"""The four endpoints that programs may call. docs/ui.md describes them."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import gradio as gr

from reelwright.job.options import INPUTS, Job
from reelwright.ui.app_state import AppState
from reelwright.ui.files import is_within, served, served_folder
from shared.errors import UserError


def build(app: AppState) -> None:
    """Registers the endpoints on the page that is being built."""

    def submit(job: dict) -> int:
        """Checks and queues a job, and returns its id."""
        return app.submit(Job.parse(_with_paths(job)))

    def status(id: int) -> dict:
        """Where a job stands."""
        entry = app.queue.get(_id(id))
        progress = entry.progress.model_dump(exclude={"preview"}) if entry.progress else None
        error = entry.error if entry.status == "failed" else None
        return entry.model_dump(include={"id", "status", "job"}) | {
            "progress": progress,
            "notices": entry.all_notices,
            "error": error,
        }

    def cancel(id: int) -> dict:
        """Stops a waiting or running job, and returns its status."""
        app.queue.cancel(_id(id))
        return status(id)

    def fetch(id: int) -> gr.FileData:
        """A finished job's video, or a zip of its frames."""
        entry = app.queue.get(_id(id))
        if not entry.output:
            raise UserError(f"Job {id} is {entry.status}, so it has no video. Ask for its status until it is done.")
        return gr.FileData(path=served(entry.output)).model_dump()

    for endpoint in (submit, status, cancel, fetch):
        gr.api(_explained(endpoint), api_name=endpoint.__name__, concurrency_limit=None)


def _id(value: Any) -> int:
    if type(value) is not int:
        raise UserError("A job's id is a whole number. Give the one that submit returned.")
    return value


def _with_paths(job: Any) -> Any:
    """A job or a shot with the paths of its uploads. `Job.parse` refuses anything that is no dict."""
    if not isinstance(job, dict):
        return job
    job = {key: _paths(value) if key in (*INPUTS, "audio") else value for key, value in job.items()}
    return job | {"shots": list(map(_with_paths, job["shots"]))} if isinstance(job.get("shots"), list) else job


def _paths(value: Any) -> Any:
    """Replaces uploads by their paths. gradio_client's `handle_file` arrives as a dict that describes the upload."""
    if isinstance(value, list):
        return [_paths(item) for item in value]
    if not isinstance(value, dict):
        return value
    path = str(value.get("path"))
    if not is_within(path, served_folder()):
        raise UserError("An input was not uploaded. Wrap its path in handle_file.")
    return path


def _explained(endpoint: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps an endpoint so that the client receives the message of a `UserError`."""

    @wraps(endpoint)
    def call(*arguments: Any) -> Any:
        try:
            return endpoint(*arguments)
        except UserError as error:
            raise gr.Error(str(error), print_exception=False) from error

    return call
