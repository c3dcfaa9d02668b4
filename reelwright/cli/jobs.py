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
from reelwright.batch.seeds import UnfinishedSeeds
from reelwright.cli.flags import given, machine_settings
from reelwright.cli.progress import say, terminal_monitor
from reelwright.cli.ray_flags import open_cluster, run_on
from reelwright.cli.stdout import abandon
from reelwright.job.options import Job
from reelwright.job.settings import Settings
from reelwright.plan.fitting import PLANNED_FOR_A_CPU
from reelwright.result import Result
from reelwright.runner import Runner
from reelwright.task import Task
from shared.errors import UserError
from shared.memo import remembering


def run_jobs(files: Sequence[Path], flags: Mapping[str, Any], dry_run: bool, as_json: bool, again: bool) -> int:
    """Runs the jobs in the files, or without files the one job that the flags describe. Returns the exit status."""
    stdout = sys.stdout  # a cluster redirects sys.stdout, so that the real one holds only results
    with ExitStack() as stack:
        try:
            settings = machine_settings(flags)
            overrides = Job.parse(given(flags, Job))
            runner = stack.enter_context(open_cluster(settings, flags)) if flags.get("ray") else Runner(settings)
        except UserError as error:
            return refuse(error, as_json)
        unfinished = None
        if not dry_run:
            from reelwright.output import clear_leftovers  # PyAV would slow a dry run

            clear_leftovers()  # even if every job is skipped
            if files and isinstance(runner, Runner):
                unfinished = stack.enter_context(UnfinishedSeeds())
        with remembering():
            entries = [entry for file in files for entry in _read(file, overrides, settings)]
            items = prepare_batch(runner, entries or [BatchItem("", overrides)], again, unfinished)
            if dry_run:
                items = [_planned(item) if isinstance(item, Task) else item for item in items]
        _say_errors(items)
        items = in_running_order(items)
        results = _one_by_one(runner, items, unfinished) if isinstance(runner, Runner) else run_on(runner, items)
        counts: Counter[str] = Counter()
        all_printed = True
        for result in results:
            counts[result.status] += 1
            all_printed &= _try_to_report(result, as_json, stdout)
    if len(items) > 1 or counts["skipped"]:
        say(_summary(counts))
    return 1 if counts["failed"] or not all_printed else 0


def refuse(error: UserError, as_json: bool) -> int:
    """Reports an error that stops the whole command, and returns the exit status."""
    say(f"Error: {error}")
    report(Result("failed", error=str(error)), as_json)
    return 1


def report(result: Result, as_json: bool, file: TextIO | None = None) -> None:
    """Prints one result on stdout: as JSON, as the video's path, or as a dry run's plan."""
    echo = partial(click.echo, file=file)
    if as_json:
        echo(result.to_json())
    elif result.output:
        echo(result.output)
    elif result.status == "planned" and (job := result.job):
        echo(f"{job.prompt}\n  {job.model}, {job.size}, {job.frames} frames, {job.steps} steps, seed {job.seed}")
        lines = [*str(result.plan).splitlines(), *(f"Notice: {notice}" for notice in result.notices)]
        echo("\n".join(f"  {line}" for line in lines))


def _try_to_report(result: Result, as_json: bool, stdout: TextIO) -> bool:
    """Returns whether the result was printed. A log on a full disk must not cost the rest of the night's jobs."""
    try:
        report(result, as_json, stdout)
    except BrokenPipeError:
        raise  # the reader has seen enough, and click ends the command
    except OSError as error:
        abandon(stdout)
        say(f"Error: The results cannot be printed: {error.strerror}. Check where stdout goes. Videos are still saved.")
        return False
    return True


def _say_errors(items: Sequence[Task | Result]) -> None:
    """Reports the invalid jobs, before the valid ones run."""
    for item in items:
        if isinstance(item, Result) and item.error:
            notices = [f"  Notice: {notice}" for notice in item.notices]
            say("\n".join([f"Error: {item.error}", *notices]))


def _summary(counts: Counter[str]) -> str:
    summary = ", ".join(f"{count} {status}" for status, count in sorted(counts.items())) + "."
    if counts["skipped"]:
        summary += " Skipped videos already exist: --again makes them anew."
    return summary


def _planned(task: Task) -> Result:
    """A dry run's result. A plan for a CPU also says how to plan for a card."""
    result = task.planned()
    return replace(result, plan=f"{result.plan}\n{PLANNED_FOR_A_CPU}") if task.plan.machine.device == "cpu" else result


def _read(file: Path, overrides: Job, settings: Settings) -> list[BatchItem]:
    """A file's jobs. A file that cannot be read counts as one failed job."""
    try:
        return read_source(file, overrides, settings.model_folders)
    except UserError as error:
        return [BatchItem("", error)]


def _one_by_one(runner: Runner, items: Sequence[Task | Result], unfinished: UnfinishedSeeds | None) -> Iterator[Result]:
    """Runs the tasks in turn on this machine, and yields every item's result."""
    for number, item in enumerate(items, start=1):
        if isinstance(item, Task) and len(items) > 1:
            say(f"Job {number} of {len(items)}")
        yield item if isinstance(item, Result) else _run(runner, item, unfinished)


def _run(runner: Runner, task: Task, unfinished: UnfinishedSeeds | None) -> Result:
    if task.has_drawn_seed:
        say(f"Seed {task.job.seed}")
        if unfinished:
            unfinished.keep(task)
    with terminal_monitor() as monitor:
        result = runner.attempt(task, monitor)
    if result.error:
        say(f"Error: {result.error}")
    elif task.has_drawn_seed and unfinished:
        unfinished.forget(task)
    return result
