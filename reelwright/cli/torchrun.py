"""The program under torchrun: rank 0 runs the command, and the other ranks join in the denoising."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress

import click

from shared.attention.shield import attention_packages_hidden
from shared.errors import UserError

INTERRUPTED = 130
_PROGRAM = "wgp.py" if sys.argv[0].endswith("wgp.py") else "--no-python reelwright"  # the wheel has no wgp.py
TORCHRUN = f"torchrun --nproc-per-node N {_PROGRAM} ..."


def launched_ranks() -> int:
    """The number of ranks, or 0 without torchrun. WORLD_SIZE alone is not enough: other launchers set it too."""
    return int(os.environ["WORLD_SIZE"]) if "TORCHELASTIC_RUN_ID" in os.environ else 0


def run_as_a_rank(command: Callable[[], object]) -> None:
    """Runs this process as one of torchrun's ranks. `command` runs on rank 0, and ends in SystemExit."""
    from reelwright.plan.machine import configure_cuda

    rank = int(os.environ["RANK"])
    if os.environ["LOCAL_WORLD_SIZE"] != os.environ["WORLD_SIZE"]:
        if os.environ["LOCAL_RANK"] == "0":
            click.echo('Error: One clip runs on the cards of one host. For several, use "batch --ray".', err=True)
        sys.exit(1)
    configure_cuda()  # first, because joining the process group initialises CUDA
    try:
        if rank == 0:
            _lead(command)
        else:
            _follow()
    except UserError as error:  # this rank may have lost rank 0, so it reports the error itself
        sys.exit(f"Error on rank {rank}: {error}")
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)


def _lead(command: Callable[[], object]) -> None:
    """Rank 0: runs the command, then tells the other ranks to exit."""
    from shared.parallel.world import joined_world

    world = joined_world()
    try:
        command()
    except SystemExit as ending:
        if ending.code != INTERRUPTED:  # on Ctrl+C the other ranks receive the signal themselves
            with suppress(UserError):  # the work is done, and torchrun reports a rank that died
                world.dismiss()
        raise


def _follow() -> None:
    """Any other rank: runs its share of each job until rank 0 tells it to exit."""
    from shared.parallel.world import joined_world

    world = joined_world()  # first, since rank 0 waits for it
    with attention_packages_hidden():
        from reelwright.render.distributed import follow

    follow(world)
