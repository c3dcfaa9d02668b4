"""The work of `download` and `models --remove`, and what they print."""

import json
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click

from reelwright.catalogue.definition import definition_files
from reelwright.catalogue.downloads import hub_sources, remove_downloads
from reelwright.catalogue.finishing_weights import downloads_for
from reelwright.catalogue.library import open_library
from reelwright.catalogue.model import Model, default_model, find_model
from reelwright.cli.progress import say, terminal_monitor
from reelwright.cli.tables import format_table
from reelwright.job.documents import blaming, read_document
from reelwright.job.files import asked_for, preset_files
from reelwright.job.options import Job
from reelwright.job.schema import suggest
from reelwright.job.settings import Settings
from reelwright.job.values import sides_of
from reelwright.plan.backends import choose
from reelwright.plan.machine import read_machine
from reelwright.runner import checked
from shared.errors import UserError
from shared.files import exists, is_file
from shared.folders import user_path
from shared.measurements import read_measurements
from shared.monitor import Monitor
from shared.weights.hub import HubSource, download, readable_size

_NETWORKS = {"rife": Job(output_fps=32, interpolator="rife"), "esrgan": Job(output_size="2x2", upscaler="esrgan")}
_KEYS_OF_A_DEFINITION = {"base", "sources", "folder"}


def run_download(name: str, flags: Job, settings: Settings, verify: bool, dry_run: bool, as_json: bool) -> None:
    """Fetches what a job with this model, preset or finishing network lacks, and prints what that was."""
    job = _NETWORKS.get(name.lower()) or _job_for(name, flags, settings)
    model, notices = (None, []) if name.lower() in _NETWORKS else _model_as_a_job_uses_it(job, settings)
    networks = downloads_for(Job.parse(asked_for(job)), settings)
    root = settings.downloads
    with terminal_monitor() as monitor:
        for notice in notices:
            monitor.notice(notice)
        if verify:
            _verify([*(_in_use(model) if model else ()), *networks], root, monitor)
        networks = [source for source in networks if not source.is_on_disk(root)]
        missing = [*(model.missing_sources() if model else ()), *networks]
        sizes = {source: source.bytes_to_fetch(root) for source in missing}
        if model and not dry_run:
            model.files(monitor)
        elif model and (download_notice := model.download_notice()):
            monitor.notice(download_notice)
        if networks and not dry_run:
            download(networks, root, monitor)
    total = sum(sizes.values())
    for_precision = f" for precision {model.precision}" if model else ""
    if as_json:
        facts = {
            "status": "planned" if dry_run else "done",
            "model": model.id if model else None,
            "precision": model.precision if model else None,
            "download_bytes": total,
            "downloads": [{"repo": source.repo, "path": source.path, "bytes": size} for source, size in sizes.items()],
            "notices": monitor.notices,
        }
        click.echo(json.dumps(facts))
    elif dry_run and sizes:
        rows = [(readable_size(size), f"{source.repo}/{source.path}") for source, size in sizes.items()]
        click.echo(format_table([*rows, (readable_size(total), f"in all,{for_precision}".rstrip(","))]))
    else:
        click.echo(f"{name} is on disk{for_precision}, and needs no network.")


def run_removal(names: Sequence[str], settings: Settings, dry_run: bool, as_json: bool) -> None:
    """Removes the downloads of these models or presets, and prints what was freed and what was kept."""
    with terminal_monitor() as monitor:
        removal = remove_downloads(names, settings, monitor, dry_run)
    if as_json:
        kept = [
            {"repo": part.source.repo, "path": part.source.path, "bytes": part.bytes, "needed_by": part.needed_by}
            for part in removal.kept
        ]
        facts = {"status": "planned" if dry_run else "done", "freed_bytes": removal.bytes}
        click.echo(json.dumps(facts | {"removed": [str(file) for file in removal.files], "kept": kept}))
        return
    for file in removal.files:
        click.echo(f"{'Would delete' if dry_run else 'Deleted'} {file}")
    for part in removal.kept:
        place = f"{part.source.repo}/{part.source.path}"
        click.echo(f"Keeping {place} ({readable_size(part.bytes)}) for {', '.join(part.needed_by)}.")
    if removal.kept:
        say("To free the shared parts too, add a --remove for each model that needs them.")
    if removal.files:
        click.echo(f"That frees {readable_size(removal.bytes)}.")
    elif not removal.kept:
        click.echo(f"Nothing was downloaded for {', '.join(names)}. Your own files are never deleted.")


def _job_for(name: str, flags: Job, settings: Settings) -> Job:
    """The flags, with `name` as the model or as the preset, whichever it is."""
    if _is_preset(name, settings):
        return Job.parse(flags.given() | {"preset": name})
    if flags.model:
        raise UserError(f'"{name}" is a model, and --model names another. Use --model only with a preset.')
    return Job.parse(flags.given() | {"model": name})


def _is_preset(name: str, settings: Settings) -> bool:
    """Whether a name or a path means a preset, rather than a model."""
    models = definition_files()
    presets = preset_files()
    if name.lower() in models:
        return False
    if name.lower() in presets:
        return True
    path = user_path(name)
    if not (exists(path) or open_library(settings.model_folders, settings.downloads).find_checkpoint(name)):
        raise UserError(f'"{name}" is not a model, a preset or a file. {suggest(name, [*models, *presets])}')
    if path.suffix.lower() not in (".json", ".toml") or not is_file(path):
        return False
    with blaming(path):
        document = read_document(path)
    return not (isinstance(document, dict) and document.keys() & _KEYS_OF_A_DEFINITION)


def _model_as_a_job_uses_it(job: Job, settings: Settings) -> tuple[Model, list[str]]:
    """The job's model, with the files that this machine's precision takes, and notices.

    The job is resolved like any other, so the two cannot disagree. It is not fitted to memory: a size that is too
    large for the card is no reason to refuse the download.
    """
    machine = read_machine(settings)
    asked = asked_for(job)
    model = find_model(asked.get("model") or default_model(machine.device), settings, asked.get("model_low"))
    with TemporaryDirectory() as folder:
        completed = Job.parse(_placeholders(model, asked, Path(folder)) | job.given())
        resolved, model, notices = checked(completed, settings, machine.device)
    return model.for_precision(choose(resolved, machine, read_measurements()).precision), notices


def _placeholders(model: Model, asked: dict[str, Any], folder: Path) -> dict[str, str]:
    """A prompt, and the blank images without which the model's job would be refused. They change no download."""
    from PIL import Image

    traits = model.spec.traits
    size = str(asked.get("size") or model.definition.defaults.size)
    blank = str(folder / "blank.png")
    Image.new("L", sides_of(size)).save(blank)
    values = {"prompt": "a", "size": size}
    if traits.needs_first_frame and "continue_from" not in asked:
        values["image"] = blank
    if traits.needs_last_frame:
        values["end_image"] = blank
    return {key: value for key, value in values.items() if key not in asked}


def _in_use(model: Model) -> list[HubSource]:
    """The model's parts and LoRAs that come from the hub, and that the job would use."""
    places = model.locations.values()
    parts = [source for source in hub_sources(model.definition) if source.location(model.downloads) in places]
    return [*parts, *model.loras]


def _verify(sources: Sequence[HubSource], root: Path, monitor: Monitor) -> None:
    """Compares finished downloads with the hub's checksums, and replaces the files that differ."""
    for source in sources:
        if source.is_on_disk(root):
            download([source], source.home(root), monitor, verify=True)
