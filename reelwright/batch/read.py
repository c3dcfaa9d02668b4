"""Reads the jobs of a batch from job files, lists of prompts, folders of images, videos, WanGP and ComfyUI."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any

from reelwright import comfyui, wangp
from reelwright.job.documents import TooManyJobs, blaming, check_count, lines_of, read_document, read_text
from reelwright.job.files import jobs_in, parse_entry, sweep_of
from reelwright.job.options import Job, beneath
from reelwright.wangp.files import IMAGES, VIDEOS
from reelwright.wangp.prompts import has_macros
from shared.errors import UserError
from shared.files import is_dir
from shared.folders import user_path


@dataclass(frozen=True)
class BatchItem:
    """One job of a batch, or the error that it gave when it was read."""

    label: str  # where it came from, for errors
    job: Job | UserError
    notices: list[str] = field(default_factory=list)
    in_sweep: bool = False  # the jobs of one sweep share a label
    is_remake: bool = False  # read from a video's record, so it runs even though that video exists


def read_source(path: Path, flags: Job, model_folders: Sequence[str] = ()) -> list[BatchItem]:
    """The jobs in a file or folder, with `flags` layered over each. Raises UserError if none can be read.

    WanGP's finetunes are looked for in `model_folders`.
    """
    with blaming(path):
        offer = comfyui.read_offer(path)
        entries = _from_workflow(path, offer, flags) if offer else _read_own_format(path, flags)
    return _read_wangp(path, flags, model_folders) if entries is None else entries


def _read_own_format(path: Path, flags: Job) -> list[BatchItem] | None:
    """The jobs in one of Reelwright's formats, or None if the file is for the WanGP importer."""
    suffix = path.suffix.lower()
    is_folder = is_dir(path)
    if is_folder or suffix in VIDEOS:
        from reelwright.output import read_record, recorded_job  # PyAV would slow a dry run

        if record := read_record(path):
            job = parse_entry(recorded_job(record).given(), path.parent, flags)
            return [BatchItem(f'"{path}"', job, is_remake=True)]
        if is_folder:
            return _per_image(f'"{path}"', flags.model_copy(update={"image": str(path)}))
    if suffix in (".json", ".toml"):
        document = read_document(path)
        if suffix == ".json" and wangp.is_wangp(document):
            return None
        return _expanded(path, jobs_in(document), flags)
    if suffix in (".txt", ""):
        text = read_text(path)
        if suffix == ".txt" and has_macros(text):
            return None
        return _expanded(path, [{"prompt": line} for line in _prompt_lines(text)], flags)
    if suffix in (".zip", ".lset", *VIDEOS, *IMAGES):
        return None
    raise UserError(
        f"{suffix} files are not read as jobs. Give a .json, .toml or .txt file, a folder of images, a video, or "
        "WanGP's .zip or .lset."
    )


def _from_workflow(path: Path, offer: comfyui.Offer, flags: Job) -> list[BatchItem]:
    """The job that a ComfyUI workflow offers. It runs only if the user has said what to run it on."""
    if not (flags.model or flags.preset):
        raise UserError(offer.refusal)
    job = parse_entry(offer.job.given(), path.parent, flags)
    return [replace(item, notices=[offer.notice]) for item in _per_image(f'"{path}"', job)]


def _read_wangp(path: Path, flags: Job, model_folders: Sequence[str]) -> list[BatchItem]:
    """The jobs in one of WanGP's files, once for each image if `--image` is a folder."""
    entries: list[BatchItem] = []
    for image in _images_in(flags.image) or (flags.image,):
        given = flags.model_copy(update={"image": image})
        for item in wangp.read_jobs(path, given, model_folders=model_folders):
            job = item.job if item.job and not item.error else UserError(item.error)
            entries.append(BatchItem(f'"{path}", {item.label}', job, item.notices))
        with blaming(path):
            check_count(len(entries))
    return entries


def _expanded(path: Path, items: list[Any], flags: Job) -> list[BatchItem]:
    """The jobs of a file's entries, with sweeps and folders of images expanded. A bad entry fails only itself."""
    check_count(len(items))
    sweeps: list[dict[str, list[Any]] | UserError] = []
    for item in items:
        try:
            sweeps.append(sweep_of(item, flags))
        except UserError as error:
            sweeps.append(error)
    total = sum(map(_job_count, sweeps))
    check_count(total)  # before expanding, since a small sweep can describe millions of jobs
    entries: list[BatchItem] = []
    for number, (item, sweep) in enumerate(zip(items, sweeps, strict=True), start=1):
        label = f'"{path}", job {number}'
        if isinstance(sweep, UserError):
            entries.append(BatchItem(label, sweep))
            continue
        for values in _swept(item, sweep):
            try:
                jobs = _per_image(label, parse_entry(values, path.parent, flags), in_sweep=bool(sweep))
                total += len(jobs) - 1
                check_count(total)
                entries += jobs
            except TooManyJobs:
                raise
            except UserError as error:
                entries.append(BatchItem(label, error))
    return entries


def _job_count(sweep: dict[str, list[Any]] | UserError) -> int:
    if isinstance(sweep, UserError):
        return 1
    return math.prod(len(values) for values in sweep.values())


def _swept(item: Any, sweep: dict[str, list[Any]]) -> Iterator[Any]:
    """A copy of the entry for each combination of the sweep's values."""
    if not isinstance(item, dict):
        return iter([item])
    fixed = {key: value for key, value in item.items() if key != "sweep"}
    combinations = (dict(zip(sweep, values, strict=True)) for values in product(*sweep.values()))
    return (beneath(fixed, swept) | swept for swept in combinations)


def _per_image(label: str, job: Job, in_sweep: bool = False) -> list[BatchItem]:
    """The job itself, or one for each image if its `image` is a folder.

    A job without a prompt takes that of the .txt file beside its image.
    """
    entries = []
    for image in map(Path, _images_in(job.image)):
        try:
            prompt = job.prompt or _caption(image.with_suffix(".txt"))
            image_job = Job.parse(job.given() | {"image": str(image), "prompt": prompt})
            entries.append(BatchItem(label, image_job, in_sweep=in_sweep))
        except UserError as error:
            entries.append(BatchItem(label, error))
    return entries or [BatchItem(label, job, in_sweep=in_sweep)]


def _images_in(name: str | None) -> list[str]:
    """The images in a folder, or an empty list if `name` is not a folder."""
    if not name:
        return []
    folder = user_path(name)
    if not is_dir(folder):
        return []
    from shared.media.stills import SUFFIXES  # Pillow would slow a dry run

    images = sorted(str(file) for file in folder.glob("[!.]*") if file.suffix.lower() in SUFFIXES)
    if not images:
        raise UserError(f'The folder "{folder}" holds no images. Give one with PNG, JPEG, WebP or HEIC files.')
    check_count(len(images))
    return images


def _caption(path: Path) -> str | None:
    with blaming(path):
        return "\n".join(_prompt_lines(read_text(path))) if path.is_file() else None


def _prompt_lines(text: str) -> list[str]:
    """The lines that are neither blank nor comments."""
    return [line for line in lines_of(text) if line and not line.startswith("#")]
