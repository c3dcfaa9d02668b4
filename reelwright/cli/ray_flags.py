"""`batch --ray [ADDRESS]`: its flags, and the way from them to a running cluster."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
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
    from reelwright.runner import Task

_ADDRESS = re.compile(rf"{LOCAL}|{AUTO}|([\w.-]+|\[[\da-fA-F:]+\]):(?P<port>[0-9]{{1,5}})")
_FOR_WORKERS = ("vram", "ram", "offload", "profile", "graphs")


class RayCommand(click.Command):
    """Click alone would take the file in `--ray FILE` for the address."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        def stands_alone(following: str) -> bool:
            return not _ADDRESS.fullmatch(following) and exists(following)

        pairs = zip(args, [*args[1:], ""], strict=False)
        args = [f"--ray={LOCAL}" if word == "--ray" and stands_alone(after) else word for word, after in pairs]
        return super().parse_args(ctx, args)


def ray_flags(command: Callable[..., Any]) -> Callable[..., Any]:
    workers = click.option(
        "--ray-workers",
        type=click.IntRange(min=1),
        callback=_needing_ray,
        help="How many workers, if not one for each GPU, or without GPUs one for each host.",
    )
    address = click.option(
        "--ray",
        is_flag=False,
        flag_value=LOCAL,
        metavar="[ADDRESS]",
        is_eager=True,
        callback=_checked,
        help="Spread the jobs over this host's GPUs, or over the Ray cluster at HOST:PORT or auto.",
    )
    return address(workers(command))


@contextmanager
def open_cluster(settings: Settings, flags: Mapping[str, Any]) -> Iterator["Cluster"]:
    from reelwright.cli.progress import say

    device = settings.device if flags["device"] or settings.device == "cpu" else "auto"  # a saved card is for one job
    if device not in ("auto", "cpu", "cuda"):
        raise UserError(
            f'device "{device}" cannot be used with --ray, which gives each worker its own. Use auto, cuda or cpu, '
            "and choose cards with CUDA_VISIBLE_DEVICES."
        )
    overrides = {key: getattr(settings, key) for key in _FOR_WORKERS if flags[key] is not None} | {"device": device}
    if flags["model_folders"]:
        overrides["model_folders"] = [str(user_path(folder)) for folder in settings.model_folders]
    with connected(flags["ray"]) as own:
        from reelwright.cluster.batch import Cluster
        from reelwright.cluster.pool import WorkerPool

        pool = WorkerPool(flags["ray_workers"], overrides, own, say)
        try:
            pool.wait_for_workers()
            yield Cluster(settings, pool, say)
        finally:
            pool.close()


def run_on(cluster: "Cluster", items: "Sequence[Task | Result]") -> Iterator[Result]:
    from tqdm import tqdm

    yield from (item for item in items if isinstance(item, Result))
    tasks = {number: item for number, item in enumerate(items, start=1) if not isinstance(item, Result)}
    with tqdm(desc="jobs", total=len(tasks), disable=not tasks) as bar:

        def show(stages: str) -> None:
            if stages != bar.postfix:
                bar.set_postfix_str(stages)

        for result in cluster.run(tasks, show):
            bar.update()
            with tqdm.external_write_mode():
                yield result


def _checked(context: click.Context, flag: click.Parameter, address: str | None) -> str | None:
    if address is None or ((match := _ADDRESS.fullmatch(address)) and int(match["port"] or 0) < 2**16):
        return address
    if "://" in address:
        raise click.BadParameter("Ray Client is not supported. Run this on a host of the cluster, with --ray auto.")
    raise click.BadParameter(f'"{address}" is neither a file nor an address. Write an address as HOST:PORT, or auto.')


def _needing_ray(context: click.Context, flag: click.Parameter, count: int | None) -> int | None:
    if count and not context.params.get("ray"):
        raise click.UsageError("--ray-workers needs --ray.")
    return count
