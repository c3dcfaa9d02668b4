"""The `doctor` command."""

import json
from dataclasses import asdict
from typing import Any

import click

from reelwright.cli.flags import machine_settings, settings_flags
from reelwright.cli.tables import format_table


@click.command()
@settings_flags()
@click.option("--again", is_flag=True, help="Measure everything anew, not only what is new or failed before.")
@click.option("--json", "as_json", is_flag=True, help="Print the report as one line of JSON.")
def doctor(again: bool, as_json: bool, **flags: Any) -> None:
    """Print the versions, and try each attention mode and kernel on this machine."""
    from reelwright.cli.progress import terminal_monitor
    from reelwright.doctor import HEADINGS, run_trials
    from reelwright.plan.machine import read_machine

    with terminal_monitor() as monitor:
        report = run_trials(read_machine(machine_settings(flags)), monitor, again)
    if as_json:
        click.echo(json.dumps(asdict(report)))
        return
    click.echo(f"{report.software()}\n\n{report.summary()}\n")
    click.echo(format_table([HEADINGS, *report.table()]))
