"""Offloading by the optional mmgp package, as an alternative to our own block streaming."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

import torch
from torch import nn


@contextmanager
def moved_by_mmgp(blocks: Iterable[nn.Module], profile: int) -> Iterator[Any]:
    """Hands blocks that are on the CPU to mmgp, which then moves each to the GPU when it is called."""
    model = nn.ModuleDict({"blocks": nn.ModuleList(blocks)})
    for module in model.modules():
        vars(module)["_lock_dtype"] = None  # or mmgp would round the fp32 norms to bf16
    default_device = torch.get_default_device()
    with redirect_stdout(sys.stderr):
        from mmgp import offload, profile_type

        manager = offload.profile({"transformer": model}, profile_type(profile), 0, quantizeTransformer=False)
    # mmgp has made the GPU the default device.
    torch.set_default_device(None if default_device.type == "cpu" else default_device)
    try:
        yield model["blocks"]
    finally:
        manager.release()
