"""The `finish` command: check every video, then finish the good ones."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import click

from reelwright.cli.flags import given, machine_settings
from reelwright.cli.jobs import refuse
from reelwright.cli.progress import say, terminal_monitor
from reelwright.finishing.files import FileTask, checked_options, prepare_file, run_file
from reelwright.job.options import Job
from reelwright.plan.machine import read_machine
from reelwright.result import Result
from shared.errors import UserError
from shared.folders import user_path
from shared.memo import remembering

T = TypeVar("T")


def finish_files(files: Sequence[Path], flags: Mapping[str, Any], dry_run: bool, as_json: bool) -> int:
    """Finishes or plans each file, and prints a result for each, in order. Returns the exit status."""
    try:
        settings = machine_settings(flags)
        machine = read_machine(settings)
        options = checked_options(given(flags, Job))
    except UserError as error:
        return refuse(error, as_json)
    with remembering():
        items = [
            _tried(file, partial(prepare_file, user_path(str(file)), options, settings, machine)) for file in files
        ]
    counts: Counter[str] = Counter()
    for number, (file, item) in enumerate(zip(files, items, strict=True), start=1):
        if isinstance(item, Result):
            result = item
        elif dry_run:
            result = item.planned()
        else:
            if len(files) > 1:
                say(f"Video {number} of {len(files)}")
            result = _tried(file, partial(_run, item))
        counts[result.status] += 1
        _report(file, result, as_json)
    if len(files) > 1:
        say(", ".join(f"{count} {status}" for status, count in sorted(counts.items())) + ".")
    return 1 if counts["failed"] else 0


def _run(task: FileTask) -> Result:
    with terminal_monitor() as monitor:
        return run_file(task, monitor)


def _tried(file: Path, work: Callable[[], T]) -> T | Result:
    """What `work` returns, or else a failed result, so that one bad file does not stop the rest."""
    try:
        return work()
    except UserError as error:
        message = str(error)
    except Exception as error:
        logging.getLogger(__name__).exception("The finishing failed.")
        message = f"{type(error).__name__}: {error}"
    if file.name not in message:
        message = f"{file.name}: {message}"
    say(f"Error: {message}")
    return Result("failed", error=message)


def _report(file: Path, result: Result, as_json: bool) -> None:
    if as_json:
        click.echo(result.to_json())
    elif result.output:
        click.echo(result.output)
    elif result.plan:
        lines = [*result.plan.splitlines(), *(f"Notice: {notice}" for notice in result.notices)]
        click.echo("\n  ".join([str(file), *lines]))
