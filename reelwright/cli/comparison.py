"""The `compare` command."""

import json
from collections.abc import Mapping
from typing import Any

import click

from reelwright.cli.flags import given, machine_settings
from reelwright.cli.jobs import refuse, report
from reelwright.cli.progress import say, terminal_monitor
from reelwright.cli.tables import format_table
from reelwright.compare import Comparison, ComparisonRow, closeness, compare, prepare_comparison
from reelwright.job.options import Job
from reelwright.runner import Runner
from reelwright.task import Task
from shared.errors import UserError


def run_comparison(key: str, flags: Mapping[str, Any], dry_run: bool, as_json: bool) -> int:
    """Runs the job once for each value that the flag `key` lists, and returns the exit status."""
    values = flags[key].split(",")
    try:
        runner = Runner(machine_settings(flags))
        job = Job.parse(given({**flags, key: None}, Job))
        if dry_run:
            items = prepare_comparison(runner, job, key, values).values()
            results = [item.planned() if isinstance(item, Task) else item for item in items]
            for result in results:
                report(result, as_json)
        else:
            with terminal_monitor() as monitor:
                comparison = compare(runner, job, key, values, monitor)
            results = [row.result for row in comparison.rows]
            if as_json:
                _print_json(comparison)
            else:
                _print_table(comparison)
    except UserError as error:
        return refuse(error, as_json)
    errors = [result.error for result in results if result.error]
    for message in errors:
        say(f"Error: {message}")
    succeeded = not errors and (dry_run or comparison.video)
    return 0 if succeeded else 1


def _print_json(comparison: Comparison) -> None:
    for row in comparison.rows:
        identical = row.psnr == float("inf")  # JSON has no infinity
        figures = {"psnr": None if identical else row.psnr, "identical": identical, "peak_memory": row.peak_memory}
        fields = {"value": row.value, **json.loads(row.result.to_json()), **figures, "side_by_side": comparison.video}
        click.echo(json.dumps(fields, default=str))


def _print_table(comparison: Comparison) -> None:
    memory = "Peak VRAM" if any(row.result.peak_vram for row in comparison.rows) else "Peak RAM"
    headings = (comparison.key.capitalize(), "Denoising", memory, "PSNR", "Video")
    click.echo(format_table([headings, *(_cells(comparison, row) for row in comparison.rows)]))
    if comparison.video:
        click.echo(f"Side by side: {comparison.video}")


def _cells(comparison: Comparison, row: ComparisonRow) -> tuple[str, ...]:
    name = row.value
    if comparison.key == "attention" and row.result.attention not in (None, row.value):
        name += f" (ran {row.result.attention})"
    seconds = "" if row.seconds is None else f"{row.seconds:.2f} s"
    memory = f"{row.peak_memory / 2**30:.2f} GiB" if row.peak_memory else ""
    return name, seconds, memory, closeness(row, comparison.exact.value), str(row.result.output or "failed")
