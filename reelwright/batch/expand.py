"""A source's jobs as they will run: under `--sweep`, repeated, and linked to the earlier jobs that they follow."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from reelwright.batch.chains import linked
from reelwright.batch.read import BatchItem, read_source
from reelwright.job.documents import blaming, check_count
from reelwright.job.options import Job
from reelwright.job.sweeps import Sweep, combinations, repeated, size_of, varying, with_keys, with_strengths
from shared.errors import UserError


def read_batch(path: Path, flags: Job, sweep: Sweep, model_folders: Sequence[str] = ()) -> list[BatchItem]:
    """All the jobs of a file or folder. Each combination of `sweep` acts as flags, and a job's own stay together."""
    placed: list[tuple[int, BatchItem]] = []
    for combination in combinations(sweep):
        entries = read_source(path, with_keys(flags, combination), model_folders)
        with blaming(path):
            check_count(len(entries) * size_of(sweep))
        for place, entry in enumerate(entries):
            entry = replace(entry, varies=entry.varies | varying(combination, sweep))
            try:
                if isinstance(entry.job, Job):
                    entry = replace(entry, job=with_strengths(entry.job, combination))
            except UserError as error:
                entry = replace(entry, job=error)
            placed.append((place, entry))
    placed.sort(key=lambda pair: pair[0])
    with blaming(path):
        return linked(with_repeats([entry for _, entry in placed]))


def with_repeats(entries: Sequence[BatchItem]) -> list[BatchItem]:
    """Each job as often as its `repeat` asks."""
    jobs: list[BatchItem] = []
    for entry in entries:
        try:
            jobs += _repeats_of(entry)
        except UserError as error:
            jobs.append(replace(entry, job=error))
        check_count(len(jobs))
    return jobs


def _repeats_of(entry: BatchItem) -> Iterator[BatchItem]:
    if isinstance(entry.job, UserError) or len(jobs := repeated(entry.job)) == 1:
        yield entry
        return
    if "seed" in entry.varies:
        raise UserError("repeat and a sweep of seed both choose the seeds. Remove one.")
    for number, job in enumerate(jobs, start=1):
        yield replace(entry, job=job, varies=entry.varies | {"repeat": number})
