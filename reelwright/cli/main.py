"""The commands. Each imports what it needs when it runs, which keeps `--help` quick."""

import io
import sys
from pathlib import Path
from typing import Any

import click

from reelwright.cli.doctor import doctor
from reelwright.cli.flags import given, job_flags, settings_flags
from reelwright.settings import Settings, load_settings
from shared.errors import UserError

INTERRUPTED = 130

dry_run_flag = click.option("--dry-run", is_flag=True, help="Validate and plan, but load and write nothing.")
json_flag = click.option("--json", "as_json", is_flag=True, help="Print one line of JSON for each item.")


class Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except UserError as error:
            raise click.ClickException(str(error)) from error
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
            ctx.exit(INTERRUPTED)


@click.group(cls=Commands, invoke_without_command=True, context_settings={"help_option_names": ["-h", "--help"]})
@click.option("--server-port", type=click.IntRange(1, 65535), default=7860, show_default=True, help="The page's port.")
@settings_flags(with_job_defaults=True)
@click.pass_context
def commands(context: click.Context, /, server_port: int, **flags: Any) -> None:
    """Makes video with the Wan diffusion transformers. Without a command, serves the web page on 127.0.0.1."""
    changes = given(flags, Settings)
    if context.invoked_subcommand is None:
        settings = load_settings().changed(**changes)
        from reelwright.ui.page import serve

        serve(settings, server_port)
    elif changes:
        raise click.UsageError(f'Put the flags after "{context.invoked_subcommand}".')


@commands.command()
@click.argument("prompt", required=False)
@job_flags(without=("prompt",))
@settings_flags()
@dry_run_flag
@json_flag
def generate(dry_run: bool, as_json: bool, **flags: Any) -> None:
    """Make one video."""
    if flags["prompt"] is None and flags["preset"] is None:
        raise click.UsageError('Give a prompt, as in: generate "a red circle moving left" --model demo')
    from reelwright.cli.jobs import run_jobs

    sys.exit(run_jobs([], flags, dry_run, as_json))


@commands.command()
@click.argument("files", nargs=-1, required=True, type=click.Path(readable=False, path_type=Path))
@job_flags()
@settings_flags()
@dry_run_flag
@json_flag
def batch(files: tuple[Path, ...], dry_run: bool, as_json: bool, **flags: Any) -> None:
    """Run the jobs in JSON, TOML or text files. Flags override the files."""
    from reelwright.cli.jobs import run_jobs

    sys.exit(run_jobs(files, flags, dry_run, as_json))


@commands.command()
@json_flag
def models(as_json: bool) -> None:
    """List the models, and what each would download."""
    from reelwright.cli.listings import list_models

    list_models(as_json)


@commands.command()
@json_flag
def presets(as_json: bool) -> None:
    """List the presets."""
    from reelwright.cli.listings import list_presets

    list_presets(as_json)


commands.add_command(doctor)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a legacy code page cannot spell every prompt
    commands()
