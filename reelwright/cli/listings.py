"""The `models` and `presets` commands."""

import json
from collections.abc import Sequence

import click

from reelwright.catalogue.definition import definition_files
from reelwright.catalogue.model import find_model
from reelwright.cli.tables import format_table
from reelwright.job.files import preset_files, read_preset
from reelwright.job.options import Job
from reelwright.job.settings import Settings
from shared.errors import UserError
from shared.weights.hub import readable_size


def list_models(settings: Settings, as_json: bool) -> None:
    """Prints each model and the size of its download. Damaged definitions are reported after the list."""
    rows = []
    errors = []
    for id in definition_files():
        try:
            model = find_model(id, settings)
        except UserError as error:
            errors.append(str(error))
            continue
        definition = model.definition
        size = model.download_bytes()
        fp8_size = model.for_precision("fp8").download_bytes()
        if as_json:
            facts = {"id": id, "name": definition.name, "download_bytes": size, "fp8_download_bytes": fp8_size}
            click.echo(json.dumps(facts | {"inputs": definition.inputs, "defaults": definition.defaults.given()}))
        else:
            rows.append((id, _describe_download(size, fp8_size), definition.name))
    _print_listing(rows, errors)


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
    _print_listing(rows, errors)


def _print_listing(rows: Sequence[Sequence[str]], errors: list[str]) -> None:
    if rows:
        click.echo(format_table(rows))
    if errors:
        raise UserError("\n".join(errors))


def _describe_download(size: int, fp8_size: int) -> str:
    text = f"{readable_size(size)} to download" if size else "on disk"
    if fp8_size < size:
        text += f" (8 bits: {readable_size(fp8_size)})"
    return text


def _describe_options(job: Job) -> str:
    options = job.given()
    if job.loras:
        options["loras"] = str(len(job.loras))
        if size := sum(lora.bytes for lora in job.loras):
            options["loras"] += f" of about {readable_size(size)} in all"
    return ", ".join(f"{key} {value}" for key, value in options.items())
