"""Worlds on 127.0.0.1 whose rank 0 is the test's own process."""

import multiprocessing
import os
import socket
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import pytest
import torch
from torch import distributed as dist

from models.wan import denoise
from models.wan.block import Block
from reelwright.render.distributed import follow
from shared.errors import UserError
from shared.parallel.world import joined_world

FAULTS = {"memory": torch.OutOfMemoryError(), "user": UserError("a bad file"), "bug": KeyError("a bug")}


def fail_once_in_a_block(order):
    """While the file `order` exists: it names the fault, and how many calls come before it."""
    forward, calls = Block.forward, count()

    def failing(*arguments):
        nonlocal calls
        if order.exists():
            fault, after = order.read_text().split()
            if next(calls) == int(after):
                order.unlink()
                calls = count()
                if fault == "death":
                    os._exit(1)
                raise FAULTS[fault]
        forward(*arguments)

    return failing


def serve(environment):
    os.environ.update(environment)
    torch.set_num_threads(1)
    Block.forward = fail_once_in_a_block(Path(environment["REELWRIGHT_HOME"], f"fault-{environment['RANK']}"))
    denoise.steps_to_skip = lambda *arguments: set()  # a rank that left to itself would decide otherwise
    follow(joined_world())


@contextmanager
def world_of(ranks, home, exit_status=0):
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    environment = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    environment |= {"WORLD_SIZE": str(ranks), "REELWRIGHT_HOME": str(home)}
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])  # so that all worlds together import the libraries once
    others = [context.Process(target=serve, args=[environment | {"RANK": str(rank)}]) for rank in range(1, ranks)]
    try:
        for process in others:
            process.start()
        with pytest.MonkeyPatch.context() as patch:
            for name, value in (environment | {"RANK": "0"}).items():
                patch.setenv(name, value)
            world = joined_world()
        yield world
        world.dismiss()
        for process in others:
            process.join(30)
        assert [process.exitcode for process in others] == [exit_status] * len(others)
    finally:
        joined_world.cache_clear()
        if dist.is_initialized():
            dist.destroy_process_group()
        for process in others:
            if process.is_alive():
                process.kill()
