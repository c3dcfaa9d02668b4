"""Blocks moved by the optional mmgp package instead of our own streaming."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

import torch
from torch import nn


@contextmanager
def moved_by_mmgp(blocks: Iterable[nn.Module], profile: int) -> Iterator[Any]:
    """Takes blocks on the CPU. Each then reaches the card when it is called."""
    tower = nn.ModuleDict({"blocks": nn.ModuleList(blocks)})
    for module in tower.modules():
        vars(module)["_lock_dtype"] = None  # or mmgp would round the fp32 norms to bf16
    default_device = torch.get_default_device()
    with redirect_stdout(sys.stderr):
        from mmgp import offload, profile_type

        manager = offload.profile({"transformer": tower}, profile_type(profile), 0, quantizeTransformer=False)
    torch.set_default_device(None if default_device.type == "cpu" else default_device)  # mmgp makes it the card
    try:
        yield tower["blocks"]
    finally:
        manager.release()
