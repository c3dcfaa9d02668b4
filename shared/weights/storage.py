"""Sums up how a whole checkpoint is stored, from its header. Needs no torch."""

from collections import Counter
from collections.abc import Iterable
from math import prod
from typing import NamedTuple

from shared.kernels.unpack.types import COMFY_PACKINGS, PACKINGS
from shared.weights.parts import Parts

FINEST_FIRST = ("full", "fp8", "rotated int8", "int8", "gguf", *COMFY_PACKINGS)  # "full" is 16 bits or more


class Storage(NamedTuple):
    """A checkpoint's format, and the type that most of its values in that format have."""

    format: str  # one of `FINEST_FIRST`
    type: str  # as the file names it, such as BF16, F8_E4M3 or Q4_K


def storage_of(tensors: Iterable[Parts]) -> Storage:
    """The coarsest format among the tensors. A quantised file keeps its small tensors in a finer one."""
    values = Counter[Storage]()
    for tensor in tensors:
        values[Storage(_format_of(tensor), tensor.entry.type)] += prod(tensor.entry.shape)
    return max(values, key=lambda storage: (FINEST_FIRST.index(storage.format), values[storage]))


def _format_of(tensor: Parts) -> str:
    kind = tensor.entry.type
    if kind in COMFY_PACKINGS:
        return kind
    if kind in PACKINGS:
        return "gguf"
    if kind == "I8":
        return "rotated int8" if tensor.rotation > 1 else "int8"
    return "fp8" if kind.startswith("F8") else "full"
