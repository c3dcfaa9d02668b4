"""The work of `download` and `models --remove`, and what they print."""

import json
from collections.abc import Sequence

import click

from reelwright.catalogue.downloads import remove_downloads
from reelwright.cli.progress import say, terminal_monitor
from reelwright.cli.tables import format_table
from reelwright.job.options import Job
from reelwright.job.settings import Settings
from reelwright.plan.machine import read_machine
from reelwright.prefetch import needs_of
from shared.weights.hub import readable_size


def run_download(name: str, flags: Job, settings: Settings, verify: bool, dry_run: bool, as_json: bool) -> None:
    """Fetches what a job with this model, preset or finishing network lacks, and prints what that was."""
    needs = needs_of(name, flags, settings, read_machine(settings))
    model = needs.model
    with terminal_monitor() as monitor:
        for notice in needs.notices:
            monitor.notice(notice)
        if verify:
            needs.verify(monitor)
        sizes = needs.missing()
        if not dry_run:
            needs.fetch(monitor)
        elif model and (download_notice := model.download_notice()):
            monitor.notice(download_notice)
    total = sum(sizes.values())
    for_precision = f" for precision {model.precision}" if model else ""
    if as_json:
        facts = {
            "status": "planned" if dry_run else "done",
            "model": model.id if model else None,
            "precision": model.precision if model else None,
            "download_bytes": total,
            "downloads": [{"repo": source.repo, "path": source.path, "bytes": size} for source, size in sizes.items()],
            "notices": monitor.notices,
        }
        click.echo(json.dumps(facts))
    elif dry_run and sizes:
        rows = [(readable_size(size), f"{source.repo}/{source.path}") for source, size in sizes.items()]
        click.echo(format_table([*rows, (readable_size(total), f"in all,{for_precision}".rstrip(","))]))
    else:
        click.echo(f"{name} is on disk{for_precision}, and needs no network.")


def run_removal(names: Sequence[str], settings: Settings, dry_run: bool, as_json: bool) -> None:
    """Removes the downloads of these models or presets, and prints what was freed and what was kept."""
    with terminal_monitor() as monitor:
        removal = remove_downloads(names, settings, monitor, dry_run)
    if as_json:
        kept = [
            {"repo": part.source.repo, "path": part.source.path, "bytes": part.bytes, "needed_by": part.needed_by}
            for part in removal.kept
        ]
        facts = {"status": "planned" if dry_run else "done", "freed_bytes": removal.bytes}
        click.echo(json.dumps(facts | {"removed": [str(file) for file in removal.files], "kept": kept}))
        return
    for file in removal.files:
        click.echo(f"{'Would delete' if dry_run else 'Deleted'} {file}")
    for part in removal.kept:
        place = f"{part.source.repo}/{part.source.path}"
        click.echo(f"Keeping {place} ({readable_size(part.bytes)}) for {', '.join(part.needed_by)}.")
    if removal.kept:
        say("To free the shared parts too, add a --remove for each model that needs them.")
    if removal.files:
        click.echo(f"That frees {readable_size(removal.bytes)}.")
    elif not removal.kept:
        click.echo(f"Nothing was downloaded for {', '.join(names)}. Your own files are never deleted.")
