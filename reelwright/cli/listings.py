"""The `models` and `presets` commands."""

import json
from typing import Any

import click

from reelwright.catalogue.definition import definition_files
from reelwright.catalogue.downloads import bytes_on_disk
from reelwright.catalogue.finding_words import describe_passed_over
from reelwright.catalogue.findings import findings_in
from reelwright.catalogue.library import open_library
from reelwright.catalogue.model import Model, find_model
from reelwright.cli import file_listing
from reelwright.cli.tables import format_table
from reelwright.job.files import preset_files, read_preset
from reelwright.job.options import Job
from reelwright.job.settings import Settings
from shared.errors import UserError
from shared.files import is_dir
from shared.folders import user_path
from shared.memo import remembering
from shared.weights.hub import readable_size


def list_models(settings: Settings, as_json: bool) -> None:
    """Prints each model with the size of its download, and then the files in the model folders.

    Damaged definitions are reported last. With `as_json`, standard output has one line for each model and no other.
    """
    models = {}
    rows = []
    errors = []
    with remembering():  # so that the folders are searched once for all models
        for id in definition_files():
            try:
                model = find_model(id, settings)
                rows.append(_facts(id, model))
                models[id] = model
            except UserError as error:
                errors.append(str(error))
        library = open_library(settings.model_folders, settings.downloads)
        findings = findings_in(library, models)
        absent = [f'"{folder}" is not a folder.' for folder in settings.model_folders if not is_dir(user_path(folder))]
        passed_over = [*absent, *library.problems, *describe_passed_over(library.entries)]

    if as_json:
        for row in rows:
            files = [file_listing.as_json(finding, row["id"]) for finding in findings if row["id"] in finding.fits]
            click.echo(json.dumps(row | {"files": files}))
    else:
        click.echo(format_table([(row["id"], _describe_download(row), row["name"]) for row in rows]))
        if findings:
            click.echo(f"\nFound:\n{file_listing.describe_findings(findings)}")
    if passed_over:
        click.echo("\n  ".join(["\nPassed over:", *passed_over]), err=as_json)
    if errors:
        raise UserError("\n".join(dict.fromkeys(errors)))


def list_presets(as_json: bool) -> None:
    """Prints each preset and its options. Damaged presets are reported after the list."""
    rows = []
    errors = []
    for name in preset_files():
        try:
            job, description = read_preset(name)
        except UserError as error:
            errors.append(str(error))
            continue
        if as_json:
            click.echo(json.dumps({"name": name, "description": description, "job": job.given()}))
        else:
            rows.append((name, f"{description} ({_describe_options(job)})"))
    if rows:
        click.echo(format_table(rows))
    if errors:
        raise UserError("\n".join(errors))


def _facts(id: str, model: Model) -> dict[str, Any]:
    return {
        "id": id,
        "name": model.definition.name,
        "download_bytes": model.download_bytes(),
        "fp8_download_bytes": model.for_precision("fp8").download_bytes(),
        "disk_bytes": bytes_on_disk(model),
        "inputs": model.definition.inputs,
        "defaults": model.definition.defaults.given(),
    }


def _describe_download(facts: dict[str, Any]) -> str:
    size, fp8_size = facts["download_bytes"], facts["fp8_download_bytes"]
    text = f"{readable_size(size)} to download" if size else "on disk"
    if fp8_size < size:
        text += f" (8 bits: {readable_size(fp8_size)})"
    if facts["disk_bytes"]:
        text += f", {readable_size(facts['disk_bytes'])} downloaded"
    return text


def _describe_options(job: Job) -> str:
    options = job.given()
    if job.loras:
        options["loras"] = str(len(job.loras))
        if size := sum(lora.bytes for lora in job.loras):
            options["loras"] += f" of about {readable_size(size)} in all"
    return ", ".join(f"{key} {value}" for key, value in options.items())
