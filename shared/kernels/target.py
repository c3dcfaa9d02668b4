"""Which kind of card the kernels are chosen for. Imports no torch."""

import os
from typing import NamedTuple

Capability = tuple[int, int]  # NVIDIA's compute capability

RTX_20 = 7, 5
AMPERE = 8, 0
RTX_30 = 8, 6
RTX_40 = 8, 9


def target_capability(capability: Capability) -> Capability:
    """The card's own capability, unless it is a Hopper card that stands in for an RTX 30.

    Triton's `DISABLE_MMA_V3=1` makes Hopper run the RTX cards' matrix instructions. That is how their path is tested.
    """
    stands_in = capability[0] == 9 and os.environ.get("DISABLE_MMA_V3") == "1"
    return RTX_30 if stands_in else capability


def target_name(name: str, capability: Capability | None) -> str:
    """The name that a card's measurements are stored under: its own, marked if it stands in for an RTX 30."""
    stands_in = capability is not None and target_capability(capability) != capability
    return f"{name} (standing in for an RTX 30)" if stands_in else name


class AttentionShape(NamedTuple):
    """The attention kernel's launch configuration: the tile size in queries and keys, `num_warps` and `num_stages`."""

    queries: int
    keys: int
    warps: int
    stages: int


class MatmulShape(NamedTuple):
    """The 8-bit matmul's launch configuration: BLOCK_M, BLOCK_N, BLOCK_K, `num_warps` and `num_stages`."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


def attention_shapes(capability: Capability) -> tuple[AttentionShape, ...]:
    """The shapes worth timing on a card, the default first. Hopper and B200 have one build, so there is no choice."""
    if capability[0] in (9, 10):
        return ()
    # Two programs of the first share a multiprocessor, and hide each other's softmax. The second reads K and V half
    # as often, which may suit a card with a small L2 cache.
    return AttentionShape(64, 128, 4, 2), AttentionShape(128, 128, 8, 3)


def matmul_shapes(capability: Capability) -> tuple[MatmulShape, ...]:
    """The shapes worth timing on a card, the default first. RTX 20 has none: it uses PyTorch's INT8 matmul."""
    if capability < AMPERE:
        return ()
    if capability[0] in (9, 10):
        return MatmulShape(128, 128, 128, 4, 3), MatmulShape(128, 256, 128, 8, 3)
    # Two programs of the first fit in a GeForce multiprocessor's 99 KiB of shared memory, and one of the others.
    return MatmulShape(128, 128, 64, 4, 4), MatmulShape(128, 256, 128, 8, 3), MatmulShape(256, 128, 64, 8, 4)
