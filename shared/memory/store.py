"""Where each block's weights live: on the device, in pinned or ordinary RAM, or in a mapped file."""

from collections.abc import Collection, Mapping, Sequence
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
    """The source of one block's weights: its part of a checkpoint."""

    def load(self, device: torch.device) -> Mapping[str, Tensor]:
        """The tensors, converted to the form in which they run. On the meta device this must be cheap."""

    def mapped(self, device: torch.device) -> Mapping[str, Tensor]:
        """The tensors as a memory-mapped file has them. A plain cast must turn them into those of `load`."""


class Place(IntEnum):
    """Where a block is kept, from the slowest to reach to the fastest."""

    FILE = 0
    PAGEABLE = 1  # ordinary RAM
    PINNED = 2
    DEVICE = 3


EVERY_PLACE = tuple(Place)


@dataclass(frozen=True)
class Stored:
    """One block's weights in their current place."""

    place: Place
    layout: BufferLayout
    tensors: Mapping[str, Tensor]
    buffer: Tensor | None = None  # what `tensors` are views of, unless they are in a file


def places(count: int, resident: int, pinned: int, pageable: int = 0) -> list[Place]:
    """The place of each of `count` blocks, given how many go to each. The rest stay in their file.

    Each place's blocks are spread evenly over the model, so that slow blocks arrive while fast ones compute. The
    ranking does not depend on the numbers given, so a small change of plan moves few blocks.
    """
    # Sorting by the reversed bits of the index spreads any prefix evenly: for 8 blocks, 0, 4, 2, 6, 1, 5, 3, 7.
    ranking = sorted(range(count), key=lambda index: f"{index:016b}"[::-1])
    fastest_first = [Place.DEVICE] * resident + [Place.PINNED] * pinned + [Place.PAGEABLE] * pageable
    place_of = dict(zip(ranking, fastest_first, strict=False))
    return [place_of.get(index, Place.FILE) for index in range(count)]


class BlockStore:
    """Holds a model's blocks between jobs, and moves them when the memory plan changes."""

    def __init__(self, sources: Sequence[BlockWeights], link: Link) -> None:
        self.link = link
        self.extras: dict[int, Stored] = {}  # what a `BlockStream` has put beside each block, for the next to use again
        self.was_loaded = False  # whether it has held all its blocks. Since then, only `evict` has dropped any.
        self._sources = sources
        self._blocks: dict[int, Stored] = {}

    @property
    def blocks(self) -> list[Stored]:
        return [self._blocks[index] for index in range(len(self._sources))]

    def arrange(
        self, resident: int, pinned: int, monitor: Monitor, pageable: int = 0, load_to: Collection[Place] = EVERY_PLACE
    ) -> None:
        """Brings each block to the place that `places` gives it, one at a time. Moves that free memory come first.

        A block that is not loaded yet is left out, unless its place is among `load_to`.
        """
        wanted = places(len(self._sources), resident, pinned, pageable)
        moves = [index for index, block in sorted(self._blocks.items()) if block.place != wanted[index]]
        moves += [index for index, place in enumerate(wanted) if index not in self._blocks and place in load_to]
        if moves:
            self.extras.clear()
        for done, index in enumerate(sorted(moves, key=lambda index: self._move_order(index, wanted[index]))):
            monitor.progress("load", done, len(moves))
            self._blocks[index] = self._move(index, wanted[index])
        self.was_loaded |= len(self._blocks) == len(self._sources)

    def evict(self) -> None:
        """Drops the blocks that are on the device. The next `arrange` loads them again."""
        self.extras.clear()
        self._blocks = {index: block for index, block in self._blocks.items() if block.place != Place.DEVICE}

    def _move_order(self, index: int, place: Place) -> tuple[bool, bool, bool]:
        """A sort key: moves to slower places, then to faster ones, then new loads. In each, pinned blocks go first."""
        current = self._blocks.get(index)
        if current is None:
            return True, True, True
        return False, current.place < place, current.place != Place.PINNED

    def _move(self, index: int, place: Place) -> Stored:
        """A copy of the block in `place`, made from where it is now or else from its checkpoint."""
        source = self._sources[index]
        device = self.link.device
        current = self._blocks.get(index)
        layout = current.layout if current else BufferLayout.of(source.load(torch.device("meta")))
        if place == Place.FILE:
            return Stored(place, layout, source.mapped(device))
        if place == Place.PINNED:
            buffer = self.link.host_buffer(layout.bytes)
        elif place == Place.PAGEABLE:
            buffer = ordinary_buffer(layout.bytes)
        else:
            buffer = torch.empty(layout.bytes, dtype=torch.uint8, device=device)
        tensors = layout.fill(buffer, current.tensors if current else source.load(device))
        return Stored(place, layout, tensors, buffer)
