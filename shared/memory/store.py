"""Where each block's weights live: on the device, in pinned or ordinary RAM, or in a mapped file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Protocol

import torch
from torch import Tensor

from shared.memory.buffer import BufferLayout
from shared.memory.link import Link
from shared.memory.pinning import ordinary_buffer
from shared.monitor import Monitor


class BlockWeights(Protocol):
    """One block in a checkpoint."""

    def load(self, device: torch.device) -> Mapping[str, Tensor]:
        """The tensors as they run. On the meta device this must be cheap."""

    def mapped(self, device: torch.device) -> Mapping[str, Tensor]:
        """Tensors backed by a file, which become those of `load` by a plain cast."""


class Place(IntEnum):
    FILE = 0
    PAGEABLE = 1  # ordinary RAM
    PINNED = 2
    DEVICE = 3


@dataclass(frozen=True)
class Stored:
    place: Place
    layout: BufferLayout
    tensors: Mapping[str, Tensor]
    buffer: Tensor | None = None  # what `tensors` are views of, unless they are in a file


def places(count: int, resident: int, pinned: int, pageable: int = 0) -> list[Place]:
    """Spreads each place evenly, so that slow blocks arrive while fast ones compute.

    The ranking does not depend on the numbers, so a small change of plan moves few blocks.
    """
    ranking = sorted(range(count), key=lambda index: f"{index:016b}"[::-1])
    ranked = [Place.DEVICE] * resident + [Place.PINNED] * pinned + [Place.PAGEABLE] * pageable + [Place.FILE] * count
    return [place for _, place in sorted(zip(ranking, ranked, strict=False))]


class BlockStore:
    def __init__(self, sources: Sequence[BlockWeights], link: Link) -> None:
        self.link, self._sources = link, sources
        self._blocks: dict[int, Stored] = {}

    @property
    def blocks(self) -> list[Stored]:
        return [self._blocks[index] for index in range(len(self._sources))]

    def arrange(self, resident: int, pinned: int, monitor: Monitor, pageable: int = 0) -> None:
        """Loads or moves blocks, one at a time, and those that free memory first."""
        wanted = places(len(self._sources), resident, pinned, pageable)
        moves = [i for i, place in enumerate(wanted) if i not in self._blocks or self._blocks[i].place != place]
        for done, index in enumerate(sorted(moves, key=lambda index: self._urgency(index, wanted[index]))):
            monitor.progress("load", done, len(moves))
            self._blocks[index] = self._move(index, wanted[index])

    def evict(self) -> None:
        """Frees the device at once; the next `arrange` loads those blocks again."""
        self._blocks = {index: block for index, block in self._blocks.items() if block.place != Place.DEVICE}

    def _urgency(self, index: int, place: Place) -> tuple[bool, bool, bool]:
        """Sorts blocks that move down before those that move up, and those that unpin memory before the others."""
        if (now := self._blocks.get(index)) is None:
            return True, True, True
        return False, now.place < place, now.place != Place.PINNED

    def _move(self, index: int, place: Place) -> Stored:
        source, device, now = self._sources[index], self.link.device, self._blocks.get(index)
        layout = now.layout if now else BufferLayout.of(source.load(torch.device("meta")))
        if place == Place.FILE:
            return Stored(place, layout, source.mapped(device))
        if place == Place.PINNED:
            buffer = self.link.host_buffer(layout.bytes)
        elif place == Place.PAGEABLE:
            buffer = ordinary_buffer(layout.bytes)
        else:
            buffer = torch.empty(layout.bytes, dtype=torch.uint8, device=device)
        layout.fill(buffer, now.tensors if now else source.load(device))
        return Stored(place, layout, layout.views(buffer), buffer)
