"""Jobs that take an earlier job's video as an input, by `job:previous` or `job:NAME` in place of a path."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from reelwright.batch.read import BatchItem
from reelwright.job.documents import check_count
from reelwright.job.options import Job, paths_in
from shared.errors import UserError
from shared.files import exists

_PREFIX = "job:"
_PREVIOUS = "previous"
_NOT_VIDEOS = ("image", "end_image", "reference_images", "audio")


def linked(entries: Sequence[BatchItem]) -> list[BatchItem]:
    """One file's jobs, each linked to the earlier job that it refers to.

    An earlier entry may have become several jobs. Then the later one follows each of them that agrees with it in what
    both vary.
    """
    by_label: dict[str, list[BatchItem]] = defaultdict(list)  # the jobs of one entry share a label
    for entry in entries:
        by_label[entry.label].append(entry)
    known: dict[str, list[BatchItem]] = {}  # by reference
    jobs: list[BatchItem] = []
    for siblings in by_label.values():
        start = len(jobs)
        for entry in siblings:
            jobs += _following(entry, known)
            check_count(len(jobs))
        names = {entry.job.name.lower() for entry in siblings if isinstance(entry.job, Job) and entry.job.name}
        known |= dict.fromkeys([*names, _PREVIOUS], jobs[start:])
    return jobs


def with_source(job: Job, video: Path) -> Job:
    """The job with this video in place of its reference."""
    return job.with_media(lambda path: video if _reference(path) else path)


def _following(entry: BatchItem, known: dict[str, list[BatchItem]]) -> list[BatchItem]:
    """The entry once for each job that it follows, or as it is if it refers to none."""
    try:
        if isinstance(entry.job, UserError) or not (name := _referred_to(entry.job)):
            return [entry]
        if name not in known:
            raise UserError(
                f"{_PREFIX}{name} is no earlier job of this file. Write {_PREFIX}{_PREVIOUS} for the one just before, "
                f"or {_PREFIX} and an earlier job's name."
            )
        if not (sources := [source for source in known[name] if _agree(source, entry)]):
            raise UserError(f"{_PREFIX}{name} sweeps the same key over other values. Give both jobs the same list.")
    except UserError as error:
        return [replace(entry, job=error)]
    return [
        replace(entry, source=source, wave=source.wave + 1, varies=source.varies | entry.varies) for source in sources
    ]


def _agree(one: BatchItem, other: BatchItem) -> bool:
    return all(one.varies[key] == other.varies[key] for key in one.varies.keys() & other.varies.keys())


def _referred_to(job: Job) -> str | None:
    """The name of the earlier job whose video this one takes."""
    names = _references_in(job)
    if len(names) > 1:
        raise UserError(f"It takes the videos of {len(names)} earlier jobs, and the limit is one. Use two batches.")
    for key in _NOT_VIDEOS if names else ():
        if _references_in(Job().model_copy(update={key: getattr(job, key)})):
            raise UserError(f"{key} cannot take an earlier job's video. To carry on from it, use continue_from.")
    return next(iter(names), None)


def _references_in(job: Job) -> set[str]:
    return set(filter(None, map(_reference, paths_in(job.with_media))))


def _reference(path: str) -> str | None:
    """What follows "job:" in the last part of a path, unless a file has that name."""
    name = Path(path).name.lower()
    return name.removeprefix(_PREFIX).strip() if name.startswith(_PREFIX) and not exists(path) else None
