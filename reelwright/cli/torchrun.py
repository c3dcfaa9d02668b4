"""The program under torchrun: rank 0 runs the command, and the other ranks wait for its orders."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress

import click

from shared.attention.shield import attention_packages_hidden
from shared.errors import UserError

INTERRUPTED = 130
TORCHRUN = "torchrun --nproc-per-node N wgp.py ..."


def launched_ranks() -> int:
    """0 without torchrun. Other launchers set WORLD_SIZE too, for work that is none of ours."""
    return int(os.environ["WORLD_SIZE"]) if "TORCHELASTIC_RUN_ID" in os.environ else 0


def run_as_a_rank(command: Callable[[], object]) -> None:
    """`command` ends in SystemExit."""
    from reelwright.plan.machine import configure_cuda

    rank = int(os.environ["RANK"])
    if os.environ["LOCAL_WORLD_SIZE"] != os.environ["WORLD_SIZE"]:
        if os.environ["LOCAL_RANK"] == "0":
            click.echo('Error: One clip runs on the cards of one host. For several, use "batch --ray".', err=True)
        sys.exit(1)
    configure_cuda()  # before joining, which looks at the cards
    try:
        _follow() if rank else _lead(command)
    except UserError as error:  # a rank that is cut off cannot leave the telling to rank 0
        sys.exit(f"Error on rank {rank}: {error}")
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)


def _lead(command: Callable[[], object]) -> None:
    from shared.parallel.world import joined_world

    world = joined_world()
    try:
        command()
    except SystemExit as ending:
        if ending.code != INTERRUPTED:  # or the others have had the signal too
            with suppress(UserError):  # the work is done, and torchrun reports a rank that died
                world.dismiss()
        raise


def _follow() -> None:
    from shared.parallel.world import joined_world

    world = joined_world()  # first, since rank 0 waits for it
    with attention_packages_hidden():
        from reelwright.render.distributed import follow

    follow(world)
