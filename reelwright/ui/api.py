"""The four endpoints that programs may call. docs/gallery.md describes them."""

import secrets
from collections import defaultdict
from collections.abc import Callable
from functools import wraps
from typing import Any

import gradio as gr

from reelwright.job.documents import check_count
from reelwright.job.options import INPUTS, Job, beneath
from reelwright.job.sweeps import combinations, job_keys, size_of, sweep_of, with_strengths
from reelwright.resolve.options import draws_seed
from reelwright.ui.app_state import AppState
from reelwright.ui.files import is_within, served, served_folder
from shared.errors import UserError
from shared.memo import remembering


def build(app: AppState) -> None:
    """Registers the endpoints on the page that is being built."""

    def submit(job: dict) -> int | list[int]:
        """Checks and queues a job, and returns its id. With `sweep` or `repeat`, it returns a list of ids."""
        with remembering():
            ids = app.submit_all(jobs_of(app, job))
        return ids if job.keys() & {"sweep", "repeat"} else ids[0]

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
        return gr.FileData(path=served(app.queue.get(_id(id)).saved_video())).model_dump()

    for endpoint in (submit, status, cancel, fetch):
        gr.api(_explained(endpoint), api_name=endpoint.__name__, concurrency_limit=None)


def jobs_of(app: AppState, entry: Any) -> list[Job]:
    """An entry's job, or those of its `sweep`. As in a batch, these share a seed that is drawn."""
    if not isinstance(entry, dict) or "sweep" not in entry:
        return [Job.parse(_with_paths(entry))]
    sweep = sweep_of(entry, Job())
    unswept = {key: value for key, value in entry.items() if key != "sweep"}
    check_count(size_of(sweep))
    drawn: dict[int, int] = defaultdict(lambda: secrets.randbelow(2**32))  # a seed for each repetition
    jobs: list[Job] = []
    for combination in combinations(sweep):
        values = job_keys(combination)
        job = Job.parse(_with_paths(beneath(unswept, values) | values))
        repeats = app.repeats_of(job)  # this checks the job's paths, before its presets are read
        if len(repeats) > 1 and len(sweep.get("seed", ())) > 1:
            raise UserError("repeat and a sweep of seed both choose the seeds. Remove one.")
        for number, each in enumerate(repeats):
            if "seed" not in sweep and draws_seed(each, app.prepare(each).model):
                each = each.model_copy(update={"seed": drawn[number]})
            jobs.append(with_strengths(each, combination))
        check_count(len(jobs))
    return jobs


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
