"""An uploaded batch file as jobs for the queue."""

from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from reelwright.batch.expand import read_batch
from reelwright.batch.read import BatchItem
from reelwright.job.documents import blaming, read_document, without_version
from reelwright.job.files import VERSION, asked_for, jobs_in
from reelwright.job.options import Job, beneath, layered
from reelwright.ui.app_state import AppState
from reelwright.ui.files import naming_uploads
from reelwright.ui.form.reading import Reading
from reelwright.ui.restore import permitted
from reelwright.wangp import is_wangp, read_jobs
from shared.errors import UserError
from shared.memo import remembering

_MOST_LINES = 8


def holds_several_jobs(app: AppState, path: Path) -> bool:
    """Whether the file is a batch, rather than the settings of one job. A sheet always is."""
    if is_sheet(path):
        return bool(batch_items(app, path))
    with suppress(UserError):  # reading it as one job says what is wrong
        return sum(item.repetition == 1 for item in batch_items(app, path)) > 1
    return False


def is_sheet(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv")


def batch_jobs(reading: Reading, path: Path) -> tuple[list[Job], list[str]]:
    """The file's jobs that can run, and why each of the others cannot."""
    jobs, refusals = [], []
    with remembering():
        for item in batch_items(reading.app, path):
            try:
                with naming_uploads():
                    jobs.append(_checked(reading, item))
            except UserError as error:
                refusals.append(f"{_place(item, path)} is left out. {error}")
    return jobs, refusals


def unreadable(items: list[BatchItem], path: Path) -> list[str]:
    """What is wrong with the entries that are no jobs."""
    return [f"{_place(item, path)}: {item.job}" for item in items if isinstance(item.job, UserError)]


def first_few(lines: list[str]) -> list[str]:
    return lines if len(lines) <= _MOST_LINES else [*lines[:_MOST_LINES], f"And {len(lines) - _MOST_LINES:,} more."]


def batch_items(app: AppState, path: Path) -> list[BatchItem]:
    return _read(path, app.path_policy.is_remote, app.settings.model_folders)


def _place(item: BatchItem, path: Path) -> str:
    return item.label.removeprefix(f'"{path}", ').capitalize()


def _checked(reading: Reading, item: BatchItem) -> Job:
    """The item's job. One that names no model, by itself or by a preset, is laid over the form's job."""
    app, job = reading.app, item.job
    if isinstance(job, UserError):
        raise job
    if item.source:
        raise UserError("It takes an earlier job's video, which only a batch on the command line can.")
    if app.path_policy.is_remote:
        job, refused = permitted(app, job)  # the pictures that an archive brought become uploads
        if refused:
            raise UserError("It names a file, and a shared page takes no paths on the server.")
    app.path_policy.check(job, app.settings)
    if "model" not in (asked := asked_for(job)):
        form = reading.first_job()
        presets = [*form.presets, *job.presets]
        job = Job.parse(layered(_left_out(form, asked), job.given()) | {"preset": presets or None})
    app.prepare(app.repeats_of(job)[0])
    return job


def _left_out(form: Job, asked: dict[str, Any]) -> dict[str, Any]:
    """The form's options that a job does not state. The file alone says how many videos there are, and of what."""
    options = form.given() | {"repeat": 1}
    if asked.keys() & {"prompt", "window_prompts", "shots"}:
        options |= {"window_prompts": [], "shots": []}  # unlike None, an empty list also replaces a preset's
    return {key: value for key, value in beneath(options, asked).items() if key not in asked}


@lru_cache(maxsize=4)  # the form asks again with each change, and an upload's path tells its contents
def _read(path: Path, is_remote: bool, model_folders: tuple[str, ...]) -> list[BatchItem]:
    if not is_remote:
        return read_batch(path, Job(), {}, model_folders)
    # The readers of a batch look into the folders that it names, which a shared page must not.
    if is_sheet(path):
        raise UserError("A shared page takes no sheets. Give a list of prompts, or a JSON or TOML file.")
    if path.suffix.lower() in (".json", ".toml"):
        with blaming(path):
            document = read_document(path)
            if not is_wangp(document):
                entries = enumerate(jobs_in(document), start=1)
                return [BatchItem(f'"{path}", job {number}', _plain_job(entry)) for number, entry in entries]
    return [
        BatchItem(f'"{path}", {item.label}', item.job if item.job and not item.error else UserError(item.error))
        for item in read_jobs(path, look_around=False)
    ]


def _plain_job(entry: object) -> Job | UserError:
    try:
        values = without_version(entry, VERSION)
        return Job.parse({key: value for key, value in values.items() if key != "description"})
    except UserError as error:
        return error
