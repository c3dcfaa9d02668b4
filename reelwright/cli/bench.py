"""The `bench` command."""

import sys
from dataclasses import replace
from typing import Any

import click

from reelwright.cli.flags import given, job_flags, machine_settings, settings_flags
from reelwright.job.options import Job

CLIP_KEYS = "model", "preset", "loras", "prompt", "image", "driving_video", "size", "frames", "steps"


@click.command()
@job_flags(without=tuple(key for key in Job.model_fields if key not in CLIP_KEYS))
@settings_flags()
@click.option("--dry-run", is_flag=True, help="With --model: show the clip's plan and the download, and run nothing.")
@click.option("--json", "as_json", is_flag=True, help="Print the report as one line of JSON.")
def bench(dry_run: bool, as_json: bool, **flags: Any) -> None:
    """Time and check this card, and print a report to share.

    It needs no download. With --model or --preset, it also checks that model's real weights and makes two short clips.
    """
    wanted = Job.parse(given(flags, Job))
    has_model = bool(wanted.model or wanted.preset)
    if not has_model and (wanted.given() or dry_run):
        flag = next(iter(wanted.given()), "dry-run")
        raise click.UsageError(f"--{flag} is for the check of a model. Add --model or --preset.")

    from reelwright.bench.clips import prepare_clip
    from reelwright.bench.markdown import markdown
    from reelwright.bench.model import check_model
    from reelwright.bench.report import report_on
    from reelwright.bench.speed import measure_speed
    from reelwright.cli import jobs
    from reelwright.cli.progress import say, terminal_monitor
    from reelwright.runner import Runner

    runner = Runner(machine_settings(flags))
    # A model that cannot be used is refused now, not after the timings.
    task = prepare_clip(runner, wanted) if has_model else None
    if task and dry_run:
        jobs.report(task.planned(), as_json)
        return
    report = None
    try:
        with terminal_monitor() as monitor:
            if task and (download := task.model.download_notice()):
                monitor.notice(download)
            speed = measure_speed(runner.machine, monitor)
            report = report_on(runner.machine, speed, has_model)
            if task:
                report = replace(report, weights=check_model(runner.settings, wanted, speed, monitor))
    finally:  # print the timings even after a failed download or Ctrl+C
        if report:
            click.echo(report.to_json() if as_json else markdown(report))
    if report.weights:
        files = [clip.file for clip in report.weights.clips] + [report.weights.side_by_side]
        for file in filter(None, files):
            say(f"Saved {file}")
    sys.exit(0 if report.passed else 1)
