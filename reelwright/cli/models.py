"""The `models` command."""

from typing import Any

import click

from reelwright.cli.flags import folder_flags, given, json_flag
from reelwright.job.settings import Settings, load_settings


@click.command()
@folder_flags()
@json_flag
def models(as_json: bool, **flags: Any) -> None:
    """List the models, and what each would download."""
    from reelwright.cli.listings import list_models

    list_models(load_settings().changed(**given(flags, Settings)), as_json)
