"""Command-line flags, derived from the fields of `Job` and `Settings`."""

from collections.abc import Callable, Mapping
from typing import Any, get_args

import click
from pydantic.fields import FieldInfo

from reelwright.cli.repeats import StackingOption
from reelwright.cli.torchrun import TORCHRUN, launched_ranks
from reelwright.job.lora import lora_entry
from reelwright.job.options import GUIDANCES, Job
from reelwright.job.schema import Schema
from reelwright.job.settings import STRATEGIES, SYSTEMS, CardSettings, RankSettings, Settings, load_settings
from reelwright.job.values import EXPERTS
from shared.errors import UserError

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
# These lists take a flag for each item, since an item may hold commas. A list of numbers is one value, like 9,10.
_REPEATABLE = ("loras", "reference_images", "window_prompts", "shots", "model_folders", "accept_licences")
_MACHINE_KEYS = [key for key in Settings.model_fields if key not in Job.model_fields]


class _FloatOrList(click.types.FloatParamType):
    """A number, or a list like 3.5,1,1,1, which is left as text for `Job` to read."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return value if "," in str(value) else super().convert(value, param, ctx)


def job_flags(*, without: tuple[str, ...] = ()) -> Decorator:
    """Adds a flag for each option of a `Job`, except those in `without`."""
    return _flags(Job, [key for key in Job.model_fields if key not in without])


def folder_flags() -> Decorator:
    """Adds the flags of the settings that say where models lie."""
    return _flags(Settings, ["model_folders", "download_dir"])


def licence_flag() -> Decorator:
    """Adds the flag that accepts a model's licence."""
    return _flags(Settings, ["accept_licences"])


def finishing_settings_flags() -> Decorator:
    """Adds the flags of the settings that matter when nothing is sampled."""
    return _flags(Settings, ["output_dir", "model_folders", "download_dir", "device", "vram", "ram"])


def settings_flags(*, with_job_defaults: bool = False) -> Decorator:
    """Adds a flag for each setting. Those that are also job options are added only `with_job_defaults`."""
    return _flags(Settings, list(Settings.model_fields) if with_job_defaults else _MACHINE_KEYS)


dry_run_flag = click.option("--dry-run", is_flag=True, help="Validate and plan, but load and write nothing.")
json_flag = click.option("--json", "as_json", is_flag=True, help="Print one line of JSON for each item.")
parallel_flag = click.option("--parallel", help=f"How torchrun's ranks divide a clip: {', '.join(STRATEGIES)}.")
sweep_flag = click.option(
    "--sweep",
    multiple=True,
    metavar="KEY=A,B",
    help="Try each value of a job key, or with loras.NAME each strength of one LoRA. Repeat the flag for each key.",
)
card_flag = click.option("--card", help="With --dry-run: plan for a card that is not here, like rtx4070.")
system_flag = click.option("--system", help=f"With --card: that card's system, if not this one: {', '.join(SYSTEMS)}.")


def check_card_flags(flags: Mapping[str, Any], dry_run: bool) -> None:
    """Refuses `--card` and `--system` where they make no sense."""
    if flags["card"] is None:
        if flags["system"] is not None:
            raise click.UsageError("--system belongs to a card that is not here. Name one, like --card rtx4070.")
    elif not dry_run:
        raise click.UsageError("--card only plans. Add --dry-run, or choose a card of this machine with --device.")
    elif flags["device"] or flags["parallel"] or flags.get("ray") or launched_ranks() > 1:
        raise click.UsageError("--card plans for that card alone. Leave out --device, --parallel, --ray and torchrun.")


def given(flags: Mapping[str, Any], schema: type[Schema]) -> dict[str, Any]:
    """The flags that were set and are fields of `schema`. `--lora-high` and `--lora-low` are entries of `loras`."""
    values = {key: value for key, value in flags.items() if key in schema.model_fields and value is not None}
    if "loras" in schema.model_fields:
        for expert in EXPERTS:
            for text in flags.get(f"lora_{expert}", ()):
                values["loras"] = (*values.get("loras", ()), lora_entry(text) | {"expert": expert})
    return values


def with_prompt(flags: dict[str, Any], argument: str | None) -> dict[str, Any]:
    """The flags, with the command's argument as the prompt."""
    if argument is not None and flags["prompt"] is not None:
        raise click.UsageError("There are two prompts, one after --prompt. Give one, and put it in quotes.")
    return flags if argument is None else flags | {"prompt": argument}


def machine_settings(flags: Mapping[str, Any]) -> Settings:
    """The settings for this run: the saved ones overridden by the flags, adapted for `--card` or torchrun."""
    changes = {key: flags[key] for key in _MACHINE_KEYS if flags.get(key) is not None}
    settings = load_settings().changed(**changes)
    if flags.get("card") is not None:  # the saved device and limits are those of this machine
        described = {key: flags[key] for key in ("card", "system", "vram", "ram")}
        return CardSettings.parse(settings.model_dump(exclude={"device"}, exclude_unset=True) | described)
    ranks = launched_ranks()
    parallel = flags.get("parallel")
    if not ranks:
        if parallel is not None:
            raise UserError(f'--parallel divides a clip among processes, but this is the only one. Use "{TORCHRUN}".')
        return settings
    if flags.get("ray") and ranks > 1:
        raise UserError("--ray gives each card jobs of its own, and torchrun makes them share each. Use only one.")
    rank_settings = RankSettings.parse(
        settings.model_dump(exclude_unset=True) | {"ranks": ranks, "parallel": parallel or "auto"}
    )
    return rank_settings if ranks > 1 else settings


def _flags(schema: type[Schema], keys: list[str]) -> Decorator:
    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for key in reversed(keys):
            if key == "loras":
                for expert in reversed(EXPERTS):
                    command = _expert_lora_flag(expert)(command)
            command = _flag(key, schema.model_fields[key])(command)
        return command

    return decorate


def _expert_lora_flag(expert: str) -> Decorator:
    text = f"A LoRA for the {expert}-noise expert alone, as FILE[:STRENGTH]. Repeat the flag for each."
    return click.option(f"--lora-{expert}", multiple=True, help=text)


def _flag(key: str, field: FieldInfo) -> Decorator:
    """The click option for one field."""
    name = key.replace("_", "-")
    text = field.description
    if key in _REPEATABLE:
        return click.option(
            f"--{name.removesuffix('s')}",
            f"--{name}",
            key,
            multiple=True,
            callback=lambda context, flag, values: values or None,
            help=f"{text} Repeat the flag for each.",
        )
    if key == "preset":
        return click.option(f"--{name}", cls=StackingOption, help=text)
    kinds = (field.annotation, *get_args(field.annotation))
    if bool in kinds:
        return click.option(f"--{name}/--no-{name}", default=None, help=text)
    if key == "seconds":
        return click.option(f"--{name}", metavar="FLOAT|source", help=text)
    if key in GUIDANCES:
        return click.option(f"--{name}", type=_FloatOrList(), help=text)
    value_type = next((kind for kind in (int, float) if kind in kinds), str)
    return click.option(f"--{name}", type=value_type, help=text)
