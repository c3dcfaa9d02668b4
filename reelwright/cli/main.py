"""The commands. Each imports what it needs when it runs, which keeps `--help` quick."""

import atexit
import gc
import io
import sys
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from reelwright import __version__
from reelwright.cli.bench import bench
from reelwright.cli.doctor import doctor
from reelwright.cli.download import download
from reelwright.cli.flags import (
    card_flag,
    check_card_flags,
    dry_run_flag,
    finishing_settings_flags,
    given,
    job_flags,
    json_flag,
    parallel_flag,
    settings_flags,
    sweep_flag,
    system_flag,
    with_prompt,
)
from reelwright.cli.models import models
from reelwright.cli.ray_flags import RayCommand, ray_flags
from reelwright.cli.repeats import tell_of_repeats
from reelwright.cli.stdout import full_disk_explained
from reelwright.cli.torchrun import INTERRUPTED, launched_ranks, run_as_a_rank
from reelwright.job.options import FINISHING, Job
from reelwright.job.paths import unquoted
from reelwright.job.settings import Settings, load_settings
from shared.errors import UserError


class PastedPath(click.Path):
    """A path that may still have the quotes that it was copied with."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return super().convert(unquoted(str(value)), param, ctx)


ANY_PATH = PastedPath(readable=False, path_type=Path)  # a bad file is a failed job, not a bad flag


class Commands(click.Group):
    """A command group that reports a `UserError` and Ctrl+C without a traceback."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        tell_of_repeats(self, args)
        return super().parse_args(ctx, args)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        if command:
            tell_of_repeats(command, rest)
        return name, command, rest

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except UserError as error:
            raise click.ClickException(str(error)) from error
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
            ctx.exit(INTERRUPTED)


@click.group(cls=Commands, invoke_without_command=True, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="Reelwright %(version)s")
@click.option("--listen", is_flag=True, help="Serve the page to other machines too, behind a password.")
@click.option("--server-name", envvar="SERVER_NAME", help="The address to serve on, if not 127.0.0.1.")
@click.option(
    "--server-port", type=click.IntRange(1, 65535), default=7860, envvar="SERVER_PORT", help="The port, if not 7860."
)
@click.option("--share", is_flag=True, help="Make a public Gradio link, behind a password.")
@click.option("--password", envvar="REELWRIGHT_PASSWORD", help="The page's password. Made up if one is needed.")
@click.option("--open-browser", is_flag=True, help="Open the page once it is up.")
@click.option("--process", type=ANY_PATH, help="Run every job in this file, as WanGP does, and serve no page.")
@dry_run_flag
@json_flag
@click.option("--gpu", help="WanGP's name for --device, like cuda:1.")
@settings_flags(with_job_defaults=True)
@click.pass_context
def commands(context: click.Context, /, **flags: Any) -> None:
    """Makes video with the Wan diffusion transformers. Without a command, serves the web page on 127.0.0.1."""
    if (
        launched_ranks() > 1
        and context.invoked_subcommand in (None, "doctor", "bench", "finish")
        and not flags["process"]
    ):
        raise UserError("Under torchrun, the ranks share the jobs of generate, batch or compare. Run this without it.")
    if context.invoked_subcommand:
        if any(context.get_parameter_source(key) is ParameterSource.COMMANDLINE for key in flags):
            raise click.UsageError(f'Put the flags after "{context.invoked_subcommand}".')
        return
    _translate_wangp_flags(flags)
    if file := flags["process"]:
        from reelwright.cli.jobs import run_jobs

        sys.exit(run_jobs([file], flags, flags["dry_run"], flags["as_json"], again=True))
    if flags["dry_run"] or flags["as_json"]:
        raise click.UsageError("--dry-run and --json need --process FILE, or a command before them.")
    settings = load_settings().changed(**given(flags, Settings))
    from reelwright.ui.app import serve

    host = "0.0.0.0" if flags["listen"] else flags["server_name"] or "127.0.0.1"
    serve(settings, host, flags["server_port"], flags["share"], flags["password"], flags["open_browser"])


def _translate_wangp_flags(flags: dict[str, Any]) -> None:
    """Turns WanGP's `--gpu` and `--profile` into our settings, in place."""
    if gpu := flags["gpu"]:
        if flags["device"]:
            click.echo("Notice: --device has no effect: --gpu names the device too.", err=True)
        flags["device"] = f"cuda:{gpu}" if gpu.isdigit() else gpu
    if profile := flags["profile"]:
        flags["profile"] = int(float(profile))
        if not flags["offload"]:
            click.echo("Notice: --profile counts only with --offload mmgp. Otherwise memory is planned.", err=True)


# WanGP also has the profiles 3.5 and 4.5, which are variants of 3 and 4.
_profile_flag = next(flag for flag in commands.params if flag.name == "profile")
_profile_flag.type = click.Choice(["1", "2", "3", "3.5", "4", "4.5", "5"])


@commands.command()
@click.argument("text", metavar="[PROMPT]", required=False)
@job_flags()
@settings_flags()
@parallel_flag
@dry_run_flag
@card_flag
@system_flag
@json_flag
def generate(text: str | None, dry_run: bool, as_json: bool, **flags: Any) -> None:
    """Make one video."""
    check_card_flags(flags, dry_run)
    flags = with_prompt(flags, text)
    if all(flags[key] is None for key in ("prompt", "window_prompts", "shots", "keep_source", "preset")):
        raise click.UsageError('Give a prompt, as in: generate "a red circle moving left" --model demo')
    from reelwright.cli.jobs import run_jobs

    sys.exit(run_jobs([], flags, dry_run, as_json, again=True))


@commands.command(cls=RayCommand)
@click.argument("files", nargs=-1, required=True, type=ANY_PATH)
@click.option("--again", is_flag=True, help="Make even the videos that are already in the output folder.")
@click.option("--skip-made", is_flag=True, help="Skip the jobs that were made before, even if their videos are gone.")
@sweep_flag
@ray_flags
@job_flags()
@settings_flags()
@parallel_flag
@dry_run_flag
@card_flag
@system_flag
@json_flag
def batch(files: tuple[Path, ...], again: bool, dry_run: bool, as_json: bool, **flags: Any) -> None:
    """Run the jobs in files, or one for each image in a folder.

    Reads JSON, TOML, CSV, TSV, text files of prompts, our videos, WanGP's files and ComfyUI's workflows. Flags
    override the files.
    """
    if again and flags["skip_made"]:
        raise click.UsageError("--again makes every job, and --skip-made only the new ones. Use one.")
    check_card_flags(flags, dry_run)
    from reelwright.cli.jobs import run_jobs

    sys.exit(run_jobs(files, flags, dry_run, as_json, again, with_index=True))


@commands.command()
@click.argument("text", metavar="[PROMPT]", required=False)
@click.option("--attention", help="The modes to compare, like sdpa,int8; or the one mode of every run.")
@click.option("--precision", help="The precisions to compare, like bf16,fp8; or the one precision of every run.")
@sweep_flag
@job_flags(without=("attention", "precision", "repeat"))
@settings_flags()
@parallel_flag
@dry_run_flag
@json_flag
def compare(text: str | None, dry_run: bool, as_json: bool, **flags: Any) -> None:
    """Run one seed under each value of one or two keys, and show them in a grid."""
    flags = with_prompt(flags, text)
    named = [key for key in ("attention", "precision") if flags[key]]
    listed = [key for key in named if "," in flags[key]]
    if not (listed or flags["sweep"]) and len(named) == 1:
        listed = named  # one value, against the exact one
    if len(listed) + len(flags["sweep"]) not in (1, 2):
        raise click.UsageError("List the values of one key or two, as in --sweep steps=4,8 or --attention sdpa,int8.")
    from reelwright.cli.comparison import run_comparison

    sweeps = [*(f"{key}={flags[key]}" for key in listed), *flags["sweep"]]
    sys.exit(run_comparison(sweeps, flags | dict.fromkeys(listed), dry_run, as_json))


@commands.command()
@click.argument("files", nargs=-1, required=True, type=ANY_PATH)
@job_flags(without=tuple(key for key in Job.model_fields if key not in FINISHING))
@click.option("--fps", type=int, help="The rate of a folder of frames that has no record.")
@finishing_settings_flags()
@dry_run_flag
@json_flag
def finish(files: tuple[Path, ...], dry_run: bool, as_json: bool, **flags: Any) -> None:
    """Give videos that exist a sound track, another frame rate or another size.

    Each is saved as NAME_finished.mp4 in the output folder, and keeps its sound unless --audio is given.
    """
    from reelwright.cli.finishing import finish_files

    sys.exit(finish_files(files, flags, dry_run, as_json))


@commands.command()
@json_flag
def presets(as_json: bool) -> None:
    """List the presets."""
    from reelwright.cli.listings import list_presets

    list_presets(as_json)


commands.add_command(models)
commands.add_command(download)
commands.add_command(doctor)
commands.add_command(bench)


def main() -> None:
    """The entry point of `wgp.py` and of the `reelwright` command."""
    atexit.register(gc.freeze)  # or Python would spend seconds on collecting torch's and diffusers' objects as it exits
    gc.set_threshold(*gc.get_threshold()[:2], 100)  # makes full collections rarer: each walks all those objects
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a legacy code page cannot encode every prompt
    with full_disk_explained():
        if launched_ranks() > 1:
            run_as_a_rank(commands)
        else:
            commands()
