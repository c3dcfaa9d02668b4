"""The `generate` and `batch` commands: validate every job, then run the valid ones."""

import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TextIO

import click

from reelwright.batch.prepare import in_running_order, prepare_batch
from reelwright.batch.read import BatchItem, read_source
from reelwright.cli.flags import given, machine_settings
from reelwright.cli.progress import say, terminal_monitor
from reelwright.cli.ray_flags import open_cluster, run_on
from reelwright.job.options import Job
from reelwright.plan.fitting import PLANNED_FOR_A_CPU
from reelwright.result import Result
from reelwright.runner import Runner, Task
from shared.errors import UserError
from shared.memo import remembering


def run_jobs(files: Sequence[Path], flags: Mapping[str, Any], dry_run: bool, as_json: bool, again: bool) -> int:
    """With no files, the flags are the one job. Returns the exit status."""
    stdout = sys.stdout  # Ray is given another, so that this one holds only results
    with ExitStack() as stack:
        try:
            settings, overrides = machine_settings(flags), Job.parse(given(flags, Job))
            runner = stack.enter_context(open_cluster(settings, flags)) if flags.get("ray") else Runner(settings)
        except UserError as error:
            return refuse(error, as_json)
        with remembering():
            entries = [entry for file in files for entry in _read(file, overrides)] or [BatchItem("", overrides)]
            items = prepare_batch(runner, entries, again)
            items = [_planned(item) if isinstance(item, Task) else item for item in items] if dry_run else items
        for item in items:
            if isinstance(item, Result) and item.error:
                say("\n".join([f"Error: {item.error}", *(f"  Notice: {notice}" for notice in item.notices)]))
        items = in_running_order(items)
        counts: Counter[str] = Counter()
        for result in _one_by_one(runner, items) if isinstance(runner, Runner) else run_on(runner, items):
            counts[result.status] += 1
            report(result, as_json, stdout)
    if len(items) > 1 or counts["skipped"]:
        summary = ", ".join(f"{count} {status}" for status, count in sorted(counts.items()))
        say(f"{summary}." + " Skipped videos already exist: --again makes them anew." * bool(counts["skipped"]))
    return 1 if counts["failed"] else 0


def refuse(error: UserError, as_json: bool) -> int:
    say(f"Error: {error}")
    report(Result("failed", error=str(error)), as_json)
    return 1


def report(result: Result, as_json: bool, file: TextIO | None = None) -> None:
    echo = partial(click.echo, file=file)
    if as_json:
        echo(result.to_json())
    elif result.output:
        echo(result.output)
    elif result.status == "planned" and (job := result.job):
        echo(f"{job.prompt}\n  {job.model}, {job.size}, {job.frames} frames, {job.steps} steps, seed {job.seed}")
        lines = [*str(result.plan).splitlines(), *(f"Notice: {notice}" for notice in result.notices)]
        echo("\n".join(f"  {line}" for line in lines))


def _planned(task: Task) -> Result:
    result = task.planned()
    return replace(result, plan=f"{result.plan}\n{PLANNED_FOR_A_CPU}") if task.plan.machine.device == "cpu" else result


def _read(file: Path, overrides: Job) -> list[BatchItem]:
    try:
        return read_source(file, overrides)
    except UserError as error:
        return [BatchItem("", error)]


def _one_by_one(runner: Runner, items: Sequence[Task | Result]) -> Iterator[Result]:
    for number, item in enumerate(items, start=1):
        if isinstance(item, Task) and len(items) > 1:
            say(f"Job {number} of {len(items)}")
        yield item if isinstance(item, Result) else _run(runner, item)


def _run(runner: Runner, task: Task) -> Result:
    with terminal_monitor() as monitor:
        result = runner.attempt(task, monitor)
    if result.error:
        say(f"Error: {result.error}")
    return result
