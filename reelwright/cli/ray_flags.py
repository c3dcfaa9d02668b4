"""`batch --ray [ADDRESS]`: its flags, opening the cluster, and running jobs on it."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

from reelwright.cluster.connection import AUTO, LOCAL, connected
from reelwright.job.settings import Settings
from reelwright.result import Result
from shared.errors import UserError
from shared.files import exists
from shared.folders import user_path

if TYPE_CHECKING:
    from reelwright.cluster.batch import Cluster
    from reelwright.task import Task

_ADDRESS = re.compile(rf"{LOCAL}|{AUTO}|([\w.-]+|\[[\da-fA-F:]+\]):(?P<port>[0-9]{{1,5}})")
_FOR_WORKERS = ("vram", "ram", "offload", "profile", "graphs")


class RayCommand(click.Command):
    """A command in which `--ray FILE` means a local Ray and a file. Click would take the file for the address."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        args = list(args)
        for index, following in enumerate(args[1:]):
            if args[index] == "--ray" and not _ADDRESS.fullmatch(following) and exists(following):
                args[index] = f"--ray={LOCAL}"
        return super().parse_args(ctx, args)


def ray_flags(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds `--ray` and `--ray-workers`."""
    workers = click.option(
        "--ray-workers",
        type=click.IntRange(min=1),
        callback=_check_workers,
        help="How many workers, if not one for each GPU, or without GPUs one for each host.",
    )
    address = click.option(
        "--ray",
        is_flag=False,
        flag_value=LOCAL,
        metavar="[ADDRESS]",
        is_eager=True,
        callback=_check_address,
        help="Spread the jobs over this host's GPUs, or over the Ray cluster at HOST:PORT or auto.",
    )
    return address(workers(command))


@contextmanager
def open_cluster(settings: Settings, flags: Mapping[str, Any]) -> Iterator["Cluster"]:
    """Connects to Ray and starts the workers, and stops them at the end."""
    from reelwright.cli.progress import say

    # A card in the saved settings is meant for runs on one card, so it is ignored here.
    device = settings.device if flags["device"] or settings.device == "cpu" else "auto"
    if device not in ("auto", "cpu", "cuda"):
        raise UserError(
            f'device "{device}" cannot be used with --ray, which gives each worker its own. Use auto, cuda or cpu, '
            "and choose cards with CUDA_VISIBLE_DEVICES."
        )
    overrides = {key: getattr(settings, key) for key in _FOR_WORKERS if flags[key] is not None} | {"device": device}
    if flags["model_folders"]:
        overrides["model_folders"] = [str(user_path(folder)) for folder in settings.model_folders]
    if flags["download_dir"]:
        overrides["download_dir"] = str(settings.downloads)
    if settings.accept_licences:  # whoever starts the batch accepts, by a flag or a saved setting
        overrides["accept_licences"] = settings.accept_licences
    with connected(flags["ray"]) as environment:
        from reelwright.cluster.batch import Cluster
        from reelwright.cluster.pool import WorkerPool

        pool = WorkerPool(flags["ray_workers"], overrides, environment, say)
        try:
            pool.wait_for_workers()
            yield Cluster(settings, pool, say)
        finally:
            pool.close()


def run_on(cluster: "Cluster", tasks: "Mapping[int, Task]") -> Iterator[Result]:
    """Yields the results of the tasks, which are given by job number, as the cluster finishes them."""
    from tqdm import tqdm

    with tqdm(desc="jobs", total=len(tasks), disable=not tasks) as bar:

        def show(stages: str) -> None:
            if stages != bar.postfix:
                bar.set_postfix_str(stages)

        for result in cluster.run(tasks, show):
            bar.update()
            with tqdm.external_write_mode():
                yield result


def _check_address(context: click.Context, flag: click.Parameter, address: str | None) -> str | None:
    if address is None:
        return None
    match = _ADDRESS.fullmatch(address)
    if match and int(match["port"] or 0) < 2**16:
        return address
    if "://" in address:
        raise click.BadParameter("Ray Client is not supported. Run this on a host of the cluster, with --ray auto.")
    raise click.BadParameter(f'"{address}" is neither a file nor an address. Write an address as HOST:PORT, or auto.')


def _check_workers(context: click.Context, flag: click.Parameter, count: int | None) -> int | None:
    if count and not context.params.get("ray"):
        raise click.UsageError("--ray-workers needs --ray.")
    return count
