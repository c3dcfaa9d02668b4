"""What `batch` is given, as jobs: batch files, prompts, folders of images, our videos and WanGP's files."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

from reelwright import wangp
from reelwright.job.documents import TooManyJobs, blaming, check_count, lines_of, read_document, read_text
from reelwright.job.files import jobs_in, parse_entry, sweep_of
from reelwright.job.options import Job
from reelwright.wangp.files import IMAGES, VIDEOS
from reelwright.wangp.prompts import has_macros
from shared.errors import UserError
from shared.files import is_dir
from shared.folders import user_path


@dataclass(frozen=True)
class BatchItem:
    """A job, or why there is none."""

    label: str  # where it came from, for errors
    job: Job | UserError
    notices: list[str] = field(default_factory=list)
    in_sweep: bool = False  # the jobs of one sweep have one label
    is_remake: bool = False  # of a video that exists, which must not count as the job being done


def read_source(path: Path, flags: Job) -> list[BatchItem]:
    """Raises UserError if nothing in it can be read."""
    with blaming(path):
        entries = _ours(path, flags)
    return _wangps(path, flags) if entries is None else entries


def _ours(path: Path, flags: Job) -> list[BatchItem] | None:
    suffix, is_folder = path.suffix.lower(), is_dir(path)
    if is_folder or suffix in VIDEOS:
        from reelwright.output import read_record, recorded_job  # PyAV would slow a dry run

        if record := read_record(path):
            return [
                BatchItem(f'"{path}"', parse_entry(recorded_job(record).given(), path.parent, flags), is_remake=True)
            ]
        if is_folder:
            return _per_image(f'"{path}"', flags.model_copy(update={"image": str(path)}))
    if suffix in (".json", ".toml"):
        document = read_document(path)
        return None if suffix == ".json" and wangp.is_wangp(document) else _expanded(path, jobs_in(document), flags)
    if suffix in (".txt", ""):
        if has_macros(text := read_text(path)) and suffix:
            return None
        return _expanded(path, [{"prompt": line} for line in _prompt_lines(text)], flags)
    if suffix in (".zip", ".lset", *VIDEOS, *IMAGES):
        return None
    raise UserError(
        f"{suffix} files are not read as jobs. Give a .json, .toml or .txt file, a folder of images, a video, or "
        "WanGP's .zip or .lset."
    )


def _wangps(path: Path, flags: Job) -> list[BatchItem]:
    entries: list[BatchItem] = []
    for image in _images_in(flags.image) or (flags.image,):
        for item in wangp.read_jobs(path, flags.model_copy(update={"image": image})):
            job = item.job if item.job and not item.error else UserError(item.error)
            entries.append(BatchItem(f'"{path}", {item.label}', job, item.notices))
        with blaming(path):
            check_count(len(entries))
    return entries


def _expanded(path: Path, items: list[Any], flags: Job) -> list[BatchItem]:
    check_count(len(items))
    sweeps: list[dict[str, list[Any]] | UserError] = []
    for item in items:
        try:
            sweeps.append(sweep_of(item, flags))
        except UserError as error:
            sweeps.append(error)
    total = sum(1 if isinstance(sweep, UserError) else math.prod(map(len, sweep.values())) for sweep in sweeps)
    check_count(total)
    entries: list[BatchItem] = []
    for number, (item, sweep) in enumerate(zip(items, sweeps, strict=True), start=1):
        label = f'"{path}", job {number}'
        if isinstance(sweep, UserError):
            entries.append(BatchItem(label, sweep))
            continue
        for values in _swept(item, sweep):
            try:
                jobs = _per_image(label, parse_entry(values, path.parent, flags), in_sweep=bool(sweep))
                check_count(total := total + len(jobs) - 1)
                entries += jobs
            except TooManyJobs:
                raise
            except UserError as error:
                entries.append(BatchItem(label, error))
    return entries


def _swept(item: Any, sweep: dict[str, list[Any]]) -> Iterator[Any]:
    if not isinstance(item, dict):
        return iter([item])
    fixed = {key: value for key, value in item.items() if key != "sweep"}
    return (fixed | dict(zip(sweep, values, strict=True)) for values in product(*sweep.values()))


def _per_image(label: str, job: Job, in_sweep: bool = False) -> list[BatchItem]:
    """A folder as `image` makes a job of each. Without a prompt, each takes that of the .txt file beside it."""
    entries = []
    for image in map(Path, _images_in(job.image)):
        try:
            prompt = job.prompt or _caption(image.with_suffix(".txt"))
            entries.append(
                BatchItem(label, Job.parse(job.given() | {"image": str(image), "prompt": prompt}), [], in_sweep)
            )
        except UserError as error:
            entries.append(BatchItem(label, error))
    return entries or [BatchItem(label, job, in_sweep=in_sweep)]


def _images_in(name: str | None) -> list[str]:
    """Empty if it is no folder."""
    if not name or not is_dir(folder := user_path(name)):
        return []
    from shared.media.stills import SUFFIXES  # Pillow would slow a dry run

    images = sorted(str(file) for file in folder.glob("[!.]*") if file.suffix.lower() in SUFFIXES)
    if not images:
        raise UserError(f'The folder "{folder}" holds no images. Give one with PNG, JPEG or WebP files.')
    check_count(len(images))
    return images


def _caption(path: Path) -> str | None:
    with blaming(path):
        return "\n".join(_prompt_lines(read_text(path))) if path.is_file() else None


def _prompt_lines(text: str) -> list[str]:
    return [line for line in lines_of(text) if line and not line.startswith("#")]
