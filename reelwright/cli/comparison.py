"""The `compare` command."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import click

from reelwright.cli.flags import given, machine_settings
from reelwright.cli.jobs import refuse, report
from reelwright.cli.progress import say, terminal_monitor
from reelwright.cli.tables import format_table
from reelwright.compare import Comparison, ComparisonRow, Grid, prepare_comparison, run_grid
from reelwright.job.options import Job
from reelwright.job.sweeps import in_words, labels_of, parse_sweeps
from reelwright.result import Result
from reelwright.runner import Runner
from reelwright.task import Task
from shared.errors import UserError


def run_comparison(sweeps: Sequence[str], flags: Mapping[str, Any], dry_run: bool, as_json: bool) -> int:
    """Runs the job once for each combination that `sweeps` list, as KEY=A,B. Returns the exit status."""
    try:
        runner = Runner(machine_settings(flags))
        job = Job.parse(given(flags, Job))
        grid = prepare_comparison(runner, job, parse_sweeps(sweeps, job))
        if dry_run:
            results = [_planned(run, grid.values[label]) for label, run in grid.runs.items()]
            for result in results:
                report(result, as_json)
        else:
            with terminal_monitor() as monitor:
                comparison = run_grid(runner, grid, monitor)
            results = [row.result for row in comparison.rows]
            if as_json:
                _print_json(comparison, grid)
            else:
                _print_table(comparison)
    except UserError as error:
        return refuse(error, as_json)
    errors = [result.error for result in results if result.error]
    for message in errors:
        say(f"Error: {message}")
    succeeded = not errors and (dry_run or comparison.video)
    return 0 if succeeded else 1


def _planned(run: Task | Result, values: Mapping[str, Any]) -> Result:
    if isinstance(run, Result):
        return run
    result = run.planned()
    return replace(result, plan=f"Varies: {in_words(labels_of(values))}\n{result.plan}")


def _print_json(comparison: Comparison, grid: Grid) -> None:
    for row in comparison.rows:
        identical = row.psnr == float("inf")  # JSON has no infinity
        figures = {"psnr": None if identical else row.psnr, "identical": identical, "peak_memory": row.peak_memory}
        values = {"value": row.value, "values": grid.values[row.value]}
        fields = {**values, **json.loads(row.result.to_json()), **figures, "side_by_side": comparison.video}
        click.echo(json.dumps(fields, default=str))


def _print_table(comparison: Comparison) -> None:
    memory = "Peak VRAM" if any(row.result.peak_vram for row in comparison.rows) else "Peak RAM"
    headings = (comparison.heading, "Denoising", memory, "PSNR", "Video")
    click.echo(format_table([headings, *(_cells(comparison, row) for row in comparison.rows)]))
    if comparison.video:
        click.echo(f"Side by side: {comparison.video}")


def _cells(comparison: Comparison, row: ComparisonRow) -> tuple[str, ...]:
    name = row.value
    if comparison.keys == ("attention",) and row.result.attention not in (None, row.value):
        name += f" (ran {row.result.attention})"
    seconds = "" if row.seconds is None else f"{row.seconds:.2f} s"
    memory = f"{row.peak_memory / 2**30:.2f} GiB" if row.peak_memory else ""
    return name, seconds, memory, comparison.closeness(row), str(row.result.output or "failed")
