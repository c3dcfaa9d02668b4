"""The `generate` and `batch` commands: validate every job, then run the valid ones."""

import hashlib
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TextIO

import click

from reelwright.batch.expand import read_batch, with_repeats
from reelwright.batch.history import History
from reelwright.batch.prepare import BatchJob, prepare_batch
from reelwright.batch.read import BatchItem
from reelwright.batch.seeds import UnfinishedSeeds
from reelwright.batch.stand_ins import StandIns
from reelwright.batch.totals import forecast
from reelwright.cli.batch_run import BatchRun
from reelwright.cli.flags import given, machine_settings
from reelwright.cli.progress import say
from reelwright.cli.ray_flags import open_cluster
from reelwright.cli.stdout import abandon
from reelwright.job.options import Job
from reelwright.job.settings import Settings
from reelwright.job.sweeps import Sweep, in_words, labels_of, parse_sweeps
from reelwright.plan.fitting import PLANNED_FOR_A_CPU
from reelwright.result import Result
from reelwright.runner import Runner
from shared.errors import UserError
from shared.folders import user_path
from shared.media.names import safe_name
from shared.memo import remembering


def run_jobs(
    files: Sequence[Path], flags: Mapping[str, Any], dry_run: bool, as_json: bool, again: bool, with_index: bool = False
) -> int:
    """Runs the jobs in the files, or without files the job that the flags describe. Returns the exit status."""
    results = _Results(as_json, sys.stdout)  # a cluster redirects sys.stdout, so that the real one holds only results
    with ExitStack() as stack:
        try:
            settings = machine_settings(flags)
            overrides = Job.parse(given(flags, Job))
            sweep = parse_sweeps(flags.get("sweep", ()), overrides)
            runner = stack.enter_context(open_cluster(settings, flags)) if flags.get("ray") else Runner(settings)
        except UserError as error:
            return refuse(error, as_json)
        unfinished = None
        if not dry_run:
            from reelwright.output import clear_leftovers  # PyAV would slow a dry run

            clear_leftovers()  # even if every job is skipped
            if files and isinstance(runner, Runner):
                unfinished = stack.enter_context(UnfinishedSeeds())
        history = History(counts_deleted=flags.get("skip_made", False))
        with remembering(), StandIns() as stand_ins:
            entries = [entry for file in files for entry in _read(file, overrides, sweep, settings)]
            entries = entries or with_repeats([BatchItem("", overrides)])
            jobs = prepare_batch(runner, entries, stand_ins, history, again, unfinished)
            planned = [job.result or _planned(job, stand_ins) for job in jobs] if dry_run else []
        _say_errors(jobs)
        for result in planned:
            results.add(result)
        if not dry_run:
            run = BatchRun(runner, jobs, history, unfinished, results.add)
            if with_index and len(jobs) > 1 and any(job.task for job in jobs):  # also after Ctrl+C
                stack.callback(_write_index, files, _index_path(files, overrides, sweep, settings), jobs, run)
            run.run()
    counts = results.counts
    if len(jobs) > 1 or counts["skipped"]:
        say(_summary(counts))
    if dry_run and len(jobs) > 1:
        for line in forecast(jobs):
            say(line)
    return 1 if counts["failed"] or not results.all_printed else 0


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


class _Results:
    """Prints the jobs' results, and counts them by status."""

    def __init__(self, as_json: bool, stdout: TextIO) -> None:
        self.counts: Counter[str] = Counter()
        self.all_printed = True
        self._as_json = as_json
        self._stdout = stdout

    def add(self, result: Result) -> None:
        self.counts[result.status] += 1
        try:
            report(result, self._as_json, self._stdout)
        except BrokenPipeError:
            raise  # the reader has seen enough, and click ends the command
        except OSError as error:  # a log on a full disk must not cost the rest of the night's jobs
            abandon(self._stdout)
            self.all_printed = False
            cause = f"The results cannot be printed: {error.strerror}"
            say(f"Error: {cause}. Check where stdout goes. Videos are still saved.")


def _say_errors(jobs: Sequence[BatchJob]) -> None:
    """Reports the invalid jobs, before the valid ones run. An error that several share is told once."""
    invalid = [job.result for job in jobs if job.result and job.result.error]
    texts = ["\n  Notice: ".join([f"Error: {result.error}", *result.notices]) for result in invalid]
    for text in dict.fromkeys(texts):
        say(text)


def _summary(counts: Counter[str]) -> str:
    summary = ", ".join(f"{count} {status}" for status, count in sorted(counts.items())) + "."
    if counts["skipped"]:
        summary += " Skipped videos were made before: --again makes them anew."
    return summary


def _planned(job: BatchJob, stand_ins: StandIns) -> Result:
    """A dry run's result, which says what varies. A plan for a CPU also says how to plan for a card."""
    assert job.task
    result = job.task.planned()
    lines = [f"Varies: {in_words(labels_of(job.entry.varies))}"] if job.entry.varies else []
    if job.entry.source:
        lines.append(f"Takes the video of {job.entry.source.label}")
    lines.append(str(result.plan))
    if job.task.plan.machine.device == "cpu":
        lines.append(PLANNED_FOR_A_CPU)
    return replace(result, job=stand_ins.hidden_in(job.task.job), plan="\n".join(lines))


def _read(file: Path, overrides: Job, sweep: Sweep, settings: Settings) -> list[BatchItem]:
    """A file's jobs. A file that cannot be read counts as one failed job."""
    try:
        return read_batch(file, overrides, sweep, settings.model_folders)
    except UserError as error:
        return [BatchItem("", error)]


def _index_path(files: Sequence[Path], overrides: Job, sweep: Sweep, settings: Settings) -> Path:
    """Where a batch's index goes. The same command gives the same path, and so brings its index up to date."""
    paths = [user_path(file) for file in files]
    tag = hashlib.sha256(ascii((list(map(str, paths)), overrides.given(), sweep)).encode()).hexdigest()[:8]
    return user_path(settings.output_dir) / f"index_{safe_name(paths[0].stem[:40])}_{tag}.html"


def _write_index(files: Sequence[Path], path: Path, jobs: Sequence[BatchJob], run: BatchRun) -> None:
    from reelwright.batch.index import write_index  # Pillow and PyAV would slow a dry run

    title = ", ".join(user_path(file).name for file in files)
    try:
        write_index(path, title, [(job.entry, run.results.get(job.entry, job.result)) for job in jobs])
    except (OSError, UserError) as error:
        say(f"Notice: The index cannot be written: {error}")
    else:
        say(f"Index: {path}")
