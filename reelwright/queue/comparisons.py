"""Comparisons in the queue: their runs, their table of figures, and the history of the finished ones.

The history has a JSON file for each comparison, in `comparisons/` in the data folder. It outlives the queue's entries.
"""

import json
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from reelwright.compare import Comparison, ComparisonRow, Grid, columns_of, prepare_comparison
from reelwright.job.options import Job
from reelwright.job.sweeps import Sweep, labels_of
from reelwright.queue.entry import Made, QueueEntry, Run, Variants
from reelwright.result import Result
from reelwright.runner import Runner
from reelwright.task import Task
from shared.errors import UserError
from shared.files import atomic, remove
from shared.folders import data_folder
from shared.weights.hub import readable_size


class Record(BaseModel):
    """A finished comparison, as its file holds it."""

    version: Literal[1] = 1
    time: float  # when it ended, in seconds since 1970
    sweep: dict[str, list[str]]
    job: dict[str, Any]  # of the first run
    table: list[list[str]]  # headings first
    notices: list[str]
    video: str


def as_entry(sweep: Sweep, runs: Mapping[str, Job | str]) -> tuple[Job, Variants]:
    """What the queue stores of a comparison. Each run is a resolved job, or the error that keeps it from running."""
    jobs = [run for run in runs.values() if isinstance(run, Job)]
    options = [job.given() for job in jobs]
    varying = [key for key in Job.model_fields if any(each.get(key) != options[0].get(key) for each in options)]
    if "preset" in varying:  # what a preset sets is resolved already
        varying.remove("preset")

    def stored(label: str, run: Job | str) -> Run:
        if isinstance(run, str):
            return Run(label=label, error=run)
        given = run.given()
        return Run(label=label, options={key: given.get(key) for key in varying})

    labels = {key: [labels_of({key: value})[key] for value in values] for key, values in sweep.items()}
    first = next(iter(labels))
    stored_runs = [stored(label, run) for label, run in runs.items()]
    return jobs[0], Variants(key=first, values=labels.pop(first), others=labels, runs=stored_runs)


def grid_of(runner: Runner, job: Job, variants: Variants) -> Grid:
    """Plans the runs of a queued comparison."""
    if not variants.runs:  # as format version 1 stores it
        return prepare_comparison(runner, job, variants.sweep)

    def job_of(run: Run) -> Job:
        return Job.parse(job.given() | run.options)

    # The entry's job is the first run that can run, with the queue's copies in place of its inputs.
    first = job_of(next(run for run in variants.runs if not run.error))
    copies = dict(zip(_inputs(first), _inputs(job), strict=True))

    def planned(run: Run) -> Task | Result:
        if run.error:
            return Result("failed", error=run.error)
        try:
            return runner.prepare(job_of(run).with_media(lambda path: copies.get(path, path)))
        except UserError as error:
            return Result("failed", error=str(error))

    runs = {run.label: planned(run) for run in variants.runs}
    return Grid(tuple(variants.sweep), runs, columns=columns_of(variants.sweep))


def _inputs(job: Job) -> list[str]:
    """The paths of a job's images, videos and sound, in a fixed order."""
    paths: list[str] = []

    def collect(path: str) -> str:
        paths.append(path)
        return path

    job.with_media(collect)
    return paths


def table_of(comparison: Comparison) -> list[list[str]]:
    """A comparison's figures as the page shows them, headings first."""

    def cells(row: ComparisonRow) -> list[str]:
        return [
            row.value,
            "" if row.seconds is None else f"{row.seconds:.1f} s",
            _ratio(comparison.reference.seconds, row.seconds),
            readable_size(row.peak_memory) if row.peak_memory else "",
            _ratio(row.peak_memory, comparison.reference.peak_memory),
            comparison.closeness(row),
            row.result.error or f"Ran with attention {row.result.attention}.",
        ]

    headings = [comparison.heading, "Denoising", "Speed", "Peak memory", "Memory", "PSNR", "Note"]
    return [headings, *map(cells, comparison.rows)]


def _ratio(numerator: float | None, denominator: float | None) -> str:
    return f"{numerator / denominator:.2f}x" if numerator and denominator else ""


def record_name(entry: QueueEntry) -> str:
    """The name of an entry's record. Unlike an id, it is never used again by a new queue."""
    return Path(entry.folder).name


def keep_record(entry: QueueEntry, made: Made, video: Path) -> None:
    """Adds a finished comparison to the history. Doing so twice adds it once."""
    assert entry.variants
    notices = list(dict.fromkeys([*entry.notices, *made.notices]))
    record = Record(
        time=time.time(), sweep=entry.variants.sweep, job=entry.job, table=made.table, notices=notices, video=str(video)
    )
    try:
        with atomic(_folder() / f"{record_name(entry)}.json") as partial:
            partial.write_text(json.dumps(record.model_dump()), encoding="utf-8")
    except OSError as error:
        raise UserError(f"The comparison's figures cannot be saved: {error}. Free some space, then retry.") from error


def adopt(entries: Sequence[QueueEntry]) -> None:
    """Adds to the history the finished comparisons that only the queue knows, as format version 1 left them."""
    known = record_names()
    for entry in reversed(entries):
        if entry.status == "done" and entry.variants and entry.made and record_name(entry) not in known:
            with suppress(UserError):  # the entry stays, so the next start tries again
                keep_record(entry, entry.made, Path(entry.output or ""))


def record_names() -> list[str]:
    return sorted(path.stem for path in _folder().glob("[!.]*.json"))


def read_records() -> tuple[dict[str, Record], list[Path]]:
    """The history by name, newest first, and the files that are damaged or of a newer format."""
    records, unreadable = {}, []
    for name in record_names():
        path = _folder() / f"{name}.json"
        try:
            records[name] = Record.model_validate(json.loads(path.read_bytes()))
        except (OSError, ValueError):
            unreadable.append(path)
    return dict(sorted(records.items(), key=lambda item: -item[1].time)), unreadable


def forget_record(name: str) -> None:
    """Deletes a record, but not its videos."""
    if name in record_names():
        remove(_folder() / f"{name}.json")


def _folder() -> Path:
    return data_folder() / "comparisons"
