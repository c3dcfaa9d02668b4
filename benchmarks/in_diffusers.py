"""Diffusers' own pass, by default and after `use_in_diffusers`: python -m benchmarks.in_diffusers 1.3b

The pass is at 832x480x81 in bf16, with random weights. The benchmark fails if the 1.3B pass gains less than 1.25x.
The size `toy` runs anywhere, and only shows that the benchmark works.
"""

import argparse
import sys
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from diffusers import WanTransformer3DModel
from torch import Tensor

from benchmarks.checkpoints import SIZES
from benchmarks.forward import for_peer, inputs, random_peer
from benchmarks.timing import relative_error, report, timed
from reelwright.attention import use_in_diffusers
from shared.attention.registry import load_backend
from tools.random_model import TINY

REPEATS = 5
LEAST_SPEEDUP = 1.25  # at 1.3B


def toy() -> tuple[Any, tuple[Tensor, Tensor, Tensor]]:
    """A tiny transformer on the CPU, and its inputs."""
    call = torch.randn(1, 16, 3, 8, 8), torch.tensor([937.0]), torch.randn(1, 8, TINY["text_dim"])
    return WanTransformer3DModel(**TINY).eval(), call


@torch.no_grad()
def measure(size: str, mode: str) -> float:
    """Reports both passes, and returns the speed-up."""
    transformer, call = toy() if size == "toy" else (random_peer(size), for_peer(*inputs()))
    device = transformer.device
    one_pass = partial(transformer, *call)
    default_seconds, expected = timed(one_pass, REPEATS)
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
    report(f"{size} pass, diffusers", card=card, seconds=default_seconds)

    use_in_diffusers(transformer, mode)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="shared.attention")  # or a fallback would be timed under our name
        seconds, output = timed(one_pass, REPEATS)
    speedup = default_seconds / seconds
    report(
        f"{size} pass, use_in_diffusers",
        attention=load_backend(mode, device).name,
        seconds=seconds,
        speedup=speedup,
        difference=relative_error(output.sample, expected.sample),
    )
    return speedup


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=[*SIZES, "toy"])
    parser.add_argument("--mode", default="auto", help="the attention mode")
    chosen = parser.parse_args(arguments)
    if chosen.size != "toy" and not torch.cuda.is_available():
        parser.error(f"{chosen.size} needs an NVIDIA card")
    speedup = measure(chosen.size, chosen.mode)
    if chosen.size == "1.3b" and speedup < LEAST_SPEEDUP:
        sys.exit(f"The pass is {speedup:.2f}x as fast. It must be at least {LEAST_SPEEDUP}x.")


if __name__ == "__main__":
    main()
