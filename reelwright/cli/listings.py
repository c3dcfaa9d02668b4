"""The `models` and `presets` commands."""

import json

import click

from reelwright.catalogue.definition import definition_files
from reelwright.catalogue.model import find_model
from reelwright.job.files import preset_files, read_preset
from reelwright.job.options import Job
from reelwright.job.settings import load_settings
from shared.errors import UserError
from shared.weights.hub import readable_size


def list_models(as_json: bool) -> None:
    folders, faults = load_settings().model_folders, []
    for id in definition_files():
        try:
            model = find_model(id, folders)
        except UserError as error:
            faults.append(str(error))
            continue
        definition, size, least = model.definition, model.download_bytes(), model.for_precision("fp8").download_bytes()
        if as_json:
            facts = {"id": id, "name": definition.name, "download_bytes": size, "fp8_download_bytes": least}
            click.echo(json.dumps(facts | {"inputs": definition.inputs, "defaults": definition.defaults.given()}))
        else:
            cost = f"{readable_size(size)} to download" if size else "on disk"
            cost += f" (8 bits: {readable_size(least)})" if least < size else ""
            click.echo(f"{id:20} {cost:38} {definition.name}")
    if faults:
        raise UserError("\n".join(faults))


def list_presets(as_json: bool) -> None:
    faults = []
    for name in preset_files():
        try:
            job, description = read_preset(name)
        except UserError as error:
            faults.append(str(error))
            continue
        if as_json:
            click.echo(json.dumps({"name": name, "description": description, "job": job.given()}))
        else:
            click.echo(f"{name:17} {description} ({_options(job)})")
    if faults:
        raise UserError("\n".join(faults))


def _options(job: Job) -> str:
    options = job.given()
    if job.loras:
        size = sum(lora.bytes for lora in job.loras)
        options["loras"] = f"{len(job.loras)}" + (f" of about {readable_size(size)} in all" if size else "")
    return ", ".join(f"{key} {value}" for key, value in options.items())
