"""The `compare` command."""

import json
from collections.abc import Mapping
from typing import Any

import click

from reelwright.cli.flags import given, machine_settings
from reelwright.cli.jobs import refuse, report
from reelwright.cli.progress import say, terminal_monitor
from reelwright.compare import Comparison, ComparisonRow, closeness, compare, prepare_comparison
from reelwright.job.options import Job
from reelwright.runner import Runner, Task
from shared.errors import UserError


def run_comparison(key: str, flags: Mapping[str, Any], dry_run: bool, as_json: bool) -> int:
    """Returns the exit status."""
    values = flags[key].split(",")
    try:
        runner, job = Runner(machine_settings(flags)), Job.parse(given({**flags, key: None}, Job))
        if dry_run:
            items = prepare_comparison(runner, job, key, values).values()
            results = [item.planned() if isinstance(item, Task) else item for item in items]
            for result in results:
                report(result, as_json)
        else:
            with terminal_monitor() as monitor:
                comparison = compare(runner, job, key, values, monitor)
            results = [row.result for row in comparison.rows]
            click.echo("\n".join(_json_lines(comparison) if as_json else _table(comparison)))
    except UserError as error:
        return refuse(error, as_json)
    errors = [result.error for result in results if result.error]
    for message in errors:
        say(f"Error: {message}")
    return 1 if errors or not (dry_run or comparison.video) else 0


def _json_lines(comparison: Comparison) -> list[str]:
    def line(row: ComparisonRow) -> str:
        identical = row.psnr == float("inf")  # which JSON cannot spell
        figures = {"psnr": None if identical else row.psnr, "identical": identical, "peak_memory": row.peak_memory}
        fields = {"value": row.value, **json.loads(row.result.to_json()), **figures, "side_by_side": comparison.video}
        return json.dumps(fields, default=str)

    return [line(row) for row in comparison.rows]


def _table(comparison: Comparison) -> list[str]:
    def cells(row: ComparisonRow) -> tuple[str, ...]:
        ran = row.result.attention
        name = (
            f"{row.value} (ran {ran})" if comparison.key == "attention" and ran not in (None, row.value) else row.value
        )
        seconds = "" if row.seconds is None else f"{row.seconds:.2f} s"
        memory = f"{row.peak_memory / 2**30:.2f} GiB" if row.peak_memory else ""
        return name, seconds, memory, closeness(row, comparison.exact.value), str(row.result.output or "failed")

    memory = "Peak VRAM" if any(row.result.peak_vram for row in comparison.rows) else "Peak RAM"
    rows = [(comparison.key.capitalize(), "Denoising", memory, "PSNR", "Video"), *map(cells, comparison.rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return lines + ([f"Side by side: {comparison.video}"] if comparison.video else [])
