"""A block's tensors side by side in one buffer, so that it moves in a single copy."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor

ALIGNMENT = 256  # bytes


@dataclass(frozen=True)
class BufferLayout:
    """Where each tensor lies in a buffer of bytes. Blocks with the same shapes and dtypes have equal layouts."""

    entries: tuple[tuple[str, torch.dtype, tuple[int, ...], int], ...]  # name, type, shape, offset
    bytes: int

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> "BufferLayout":
        entries = []
        offset = 0
        for name, tensor in sorted(tensors.items()):
            entries.append((name, tensor.dtype, tuple(tensor.shape), offset))
            padding = -tensor.nbytes % ALIGNMENT
            offset += tensor.nbytes + padding
        return cls(tuple(entries), offset)

    def views(self, buffer: Tensor) -> dict[str, Tensor]:
        """The tensors as views of a uint8 buffer. Nothing is copied."""
        return {
            name: buffer[offset : offset + prod(shape) * dtype.itemsize].view(dtype).view(shape)
            for name, dtype, shape, offset in self.entries
        }

    def fill(self, buffer: Tensor, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Copies the tensors into the buffer, casting each to its dtype in the layout. Returns the copies."""
        return {name: view.copy_(tensors[name]) for name, view in self.views(buffer).items()}
