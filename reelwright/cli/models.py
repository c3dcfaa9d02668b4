"""The `models` command."""

from typing import Any

import click

from reelwright.cli.flags import folder_flags, given, json_flag
from reelwright.job.settings import Settings, load_settings


@click.command()
@click.option(
    "--remove",
    metavar="ID",
    multiple=True,
    help="Delete what was downloaded for this model or preset, except what others need. Repeat the flag for each.",
)
@click.option("--dry-run", is_flag=True, help="With --remove: list the files, and delete nothing.")
@folder_flags()
@json_flag
def models(remove: tuple[str, ...], dry_run: bool, as_json: bool, **flags: Any) -> None:
    """List the models and the files in the model folders, or remove downloads."""
    if dry_run and not remove:
        raise click.UsageError("--dry-run belongs to --remove. Listing the models changes nothing.")
    settings = load_settings().changed(**given(flags, Settings))
    if remove:
        from reelwright.cli.downloading import run_removal

        run_removal(remove, settings, dry_run, as_json)
    else:
        from reelwright.cli.listings import list_models

        list_models(settings, as_json)
