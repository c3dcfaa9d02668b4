"""The `generate` and `batch` commands: validate every job, then run the valid ones in order."""

import traceback
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import click

from reelwright.catalogue import find_model
from reelwright.cli.flags import given, machine_settings
from reelwright.cli.progress import say, terminal_monitor
from reelwright.job import Job
from reelwright.job_files import parse_entry, read_entries
from reelwright.result import Result
from reelwright.runner import Runner, Task
from shared.errors import UserError


def run_jobs(files: Sequence[Path], flags: Mapping[str, Any], dry_run: bool, as_json: bool) -> int:
    """With no files, the flags are the one job. Returns the exit status."""
    try:
        runner, overrides = Runner(machine_settings(flags)), Job.parse(given(flags, Job))
        find_once = cache(find_model)

        def prepare(entry: Any, folder: Path) -> Task:
            return runner.prepare(parse_entry(entry, folder, overrides), find_once)

        items = [item for file in files for item in _prepare_file(file, prepare)] or [runner.prepare(overrides)]
    except UserError as error:
        _report(_failure(str(error)), as_json)
        return 1
    failures = 0
    for number, item in enumerate(items, start=1):
        if isinstance(item, Task) and len(items) > 1 and not dry_run:
            say(f"Job {number} of {len(items)}")
        result = item if isinstance(item, Result) else item.planned() if dry_run else _run(runner, item)
        failures += result.status == "failed"
        _report(result, as_json)
    if len(items) > 1:
        say(f"{len(items) - failures} {'planned' if dry_run else 'done'}, {failures} failed.")
    return 1 if failures else 0


def _prepare_file(file: Path, prepare: Callable[[Any, Path], Task]) -> list[Task | Result]:
    try:
        entries = read_entries(file)
    except UserError as error:
        return [_failure(f'"{file}": {error}')]
    items: list[Task | Result] = []
    for number, entry in enumerate(entries, start=1):
        try:
            items.append(prepare(entry, file.parent))
        except UserError as error:
            items.append(_failure(f'"{file}", job {number}: {error}'))
    return items


def _run(runner: Runner, task: Task) -> Result:
    with terminal_monitor() as monitor:
        try:
            return runner.run(task, monitor)
        except UserError as error:
            message = str(error)
        except Exception as error:  # a fault in one job must not cost the rest of the batch
            say(traceback.format_exc())
            message = f"{type(error).__name__}: {error}"
    return _failure(message, job=task.job, notices=monitor.notices, seconds=monitor.seconds)


def _failure(message: str, **details: Any) -> Result:
    say(f"Error: {message}")
    return Result("failed", error=message, **details)


def _report(result: Result, as_json: bool) -> None:
    if as_json:
        click.echo(result.to_json())
    elif result.output:
        click.echo(result.output)
    elif result.status == "planned" and (job := result.job):
        click.echo(f"{job.prompt}\n  {job.model}, {job.size}, {job.frames} frames, {job.steps} steps, seed {job.seed}")
        for line in [*str(result.plan).splitlines(), *(f"Notice: {notice}" for notice in result.notices)]:
            click.echo(f"  {line}")
