"""Reads the jobs of a batch from job files, sheets, lists of prompts, folders of images, videos, WanGP and ComfyUI."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from reelwright import comfyui, wangp
from reelwright.batch import sheet
from reelwright.job.documents import TooManyJobs, blaming, check_count, lines_of, read_document, read_text
from reelwright.job.files import asked_for, jobs_in, parse_entry
from reelwright.job.options import Job, beneath
from reelwright.job.sweeps import Sweep, combinations, job_keys, size_of, sweep_of, varying, with_strengths
from reelwright.wangp.files import IMAGES, VIDEOS
from reelwright.wangp.prompts import has_macros
from shared.errors import UserError
from shared.files import is_dir
from shared.folders import user_path


@dataclass(frozen=True, eq=False)
class BatchItem:
    """One job of a batch, or the error that it gave when it was read."""

    label: str  # where it came from, for errors. The jobs of one entry or row share it
    job: Job | UserError
    notices: list[str] = field(default_factory=list)
    is_remake: bool = False  # read from a video's record, so it runs even though that video exists
    varies: dict[str, Any] = field(default_factory=dict)  # its swept values, and as "repeat" its number from 1
    own_sweep: tuple[str, ...] = ()  # the job keys that the file itself sweeps
    source: "BatchItem | None" = field(default=None, repr=False)  # the earlier job whose video it takes
    wave: int = 0  # one more than that of its source

    @property
    def repetition(self) -> int:
        return int(self.varies.get("repeat", 1))

    @property
    def seed_group(self) -> tuple[str, int] | None:
        """What the jobs of a sweep have in common, which share a drawn seed. None outside a sweep."""
        return (self.label, self.repetition) if self.own_sweep or self.varies.keys() - {"repeat"} else None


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
    if suffix in sheet.SUFFIXES:
        return _from_sheet(path, flags)
    if suffix in (".txt", ""):
        text = read_text(path)
        if suffix == ".txt" and has_macros(text):
            return None
        return _expanded(path, [{"prompt": line} for line in _prompt_lines(text)], flags)
    if suffix in (".zip", ".lset", *VIDEOS, *IMAGES):
        return None
    if suffix in (".xlsx", ".xls", ".ods", ".numbers"):
        raise UserError(f'{suffix} files are not read as jobs. Save the sheet as "CSV UTF-8".')
    raise UserError(
        f"{suffix} files are not read as jobs. Give a .json, .toml, .csv, .tsv or .txt file, a folder of images, a "
        "video, or WanGP's .zip or .lset."
    )


def _from_sheet(path: Path, flags: Job) -> list[BatchItem]:
    """The jobs of a sheet's rows. A bad row fails only itself."""
    entries: list[BatchItem] = []
    for row in sheet.read_sheet(path):
        label = f'"{path}", row {row.number}'
        try:
            if isinstance(row.values, UserError):
                raise row.values
            jobs = _per_image(label, parse_entry(row.values, path.parent, flags))
        except UserError as error:
            jobs = [BatchItem(label, error)]
        entries += [replace(job, notices=row.notices) for job in jobs]
        check_count(len(entries))
    return entries


def _from_workflow(path: Path, offer: comfyui.Offer, flags: Job) -> list[BatchItem]:
    """The job that a ComfyUI workflow offers. It runs only if the user has said what to run it on."""
    if not asked_for(flags).get("model"):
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
    sweeps: list[Sweep | UserError] = []
    for item in items:
        try:
            sweeps.append(sweep_of(item, flags))
        except UserError as error:
            sweeps.append(error)
    total = sum(1 if isinstance(sweep, UserError) else size_of(sweep) for sweep in sweeps)
    check_count(total)  # before expanding, since a small sweep can describe millions of jobs
    entries: list[BatchItem] = []
    for number, (item, sweep) in enumerate(zip(items, sweeps, strict=True), start=1):
        label = f'"{path}", job {number}'
        if isinstance(sweep, UserError):
            entries.append(BatchItem(label, sweep))
            continue
        for combination in combinations(sweep):
            try:
                job = parse_entry(_swept(item, job_keys(combination)), path.parent, flags)
                jobs = _per_image(label, with_strengths(job, combination))
                total += len(jobs) - 1
                check_count(total)
            except TooManyJobs:
                raise
            except UserError as error:
                jobs = [BatchItem(label, error)]
            varies, keys = varying(combination, sweep), tuple(job_keys(combination))
            entries += [replace(job, varies=varies, own_sweep=keys) for job in jobs]
    return entries


def _swept(item: Any, values: dict[str, Any]) -> Any:
    """The entry with these values in place of its sweep."""
    if not isinstance(item, dict):
        return item
    return beneath({key: value for key, value in item.items() if key != "sweep"}, values) | values


def _per_image(label: str, job: Job) -> list[BatchItem]:
    """The job itself, or one for each image if its `image` is a folder.

    A job without a prompt takes that of the .txt file beside its image.
    """
    entries = []
    for image in map(Path, _images_in(job.image)):
        try:
            prompt = job.prompt or _caption(image.with_suffix(".txt"))
            image_job = Job.parse(job.given() | {"image": str(image), "prompt": prompt})
            entries.append(BatchItem(label, image_job))
        except UserError as error:
            entries.append(BatchItem(label, error))
    return entries or [BatchItem(label, job)]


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
