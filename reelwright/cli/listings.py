"""The `models` and `presets` commands."""

import json

import click

from reelwright.catalogue import find_model
from reelwright.definition import read_definitions
from reelwright.job_files import preset_files, read_preset
from shared.errors import UserError
from shared.weights.hub import readable_size


def list_models(as_json: bool) -> None:
    for id, definition in read_definitions().items():
        size = find_model(id).download_bytes()
        if as_json:
            facts = {"id": id, "name": definition.name, "download_bytes": size, "defaults": definition.defaults.given()}
            click.echo(json.dumps(facts))
        else:
            click.echo(f"{id:18}{f'{readable_size(size)} to download' if size else 'on disk':22}{definition.name}")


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
            options = ", ".join(f"{key} {value}" for key, value in job.given().items())
            click.echo(f"{name:11} {description} ({options})")
    if faults:
        raise UserError("\n".join(faults))
