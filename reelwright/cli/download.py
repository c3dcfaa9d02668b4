"""The `download` command."""

from typing import Any

import click

from reelwright.cli.flags import folder_flags, given, json_flag, licence_flag
from reelwright.job.options import Job
from reelwright.job.settings import Settings, load_settings


@click.command()
@click.argument("name", metavar="MODEL-OR-PRESET")
@click.option("--model", help="The model for a preset, if not its own.")
@click.option("--precision", help=Job.model_fields["precision"].description)
@click.option("--quality", help=Job.model_fields["quality"].description)
@click.option("--device", help=Settings.model_fields["device"].description)
@folder_flags()
@licence_flag()
@click.option("--verify", is_flag=True, help="Also compare earlier downloads with the hub's checksums, and mend them.")
@click.option("--dry-run", is_flag=True, help="List what would be fetched, without the network.")
@json_flag
def download(name: str, verify: bool, dry_run: bool, as_json: bool, **flags: Any) -> None:
    """Fetch ahead of time what a job on this machine would download.

    The helper networks have names too: rife, esrgan, pose, depth, edges and background.
    """
    if verify and dry_run:
        raise click.UsageError("--verify asks the hub and replaces files, which --dry-run never does. Use only one.")
    from reelwright.cli.downloading import run_download

    job = Job.parse(given(flags, Job))
    machine_flags = {key: value for key, value in given(flags, Settings).items() if key not in Job.model_fields}
    run_download(name, job, load_settings().changed(**machine_flags), verify, dry_run, as_json)
