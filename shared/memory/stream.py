"""Blocks that are not resident pass through two fixed slots, each arriving while the one before computes."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import cycle
from typing import Generic, TypeVar

import torch
from torch import Tensor

from shared.memory.buffer import BufferLayout
from shared.memory.link import Link, Mark
from shared.memory.plan import RING, SLOTS
from shared.memory.store import Place, Stored

Block = TypeVar("Block")


class BlockStream(Generic[Block]):
    """Iterate once a pass, and use each block before taking the next. Close it to free the slots.

    `extras` gives the tensors that join or replace those of a block. They follow it into its slot as a second parcel.
    """

    def __init__(
        self,
        stored: list[Stored],
        link: Link,
        build: Callable[[Mapping[str, Tensor]], Block],
        extras: Callable[[int], Mapping[str, Tensor]] = lambda index: {},
    ) -> None:
        self._stored, self._link, self._build = stored, link, build
        away = [index for index, block in enumerate(stored) if block.place != Place.DEVICE]
        self._resident = {i: build({**block.tensors, **extras(i)}) for i, block in enumerate(stored) if i not in away}
        unpinned = [block for block in stored if block.place < Place.PINNED]
        # The ring's buffers come first: if little can be pinned, they gain the most from it.
        largest = max((block.layout.bytes for block in unpinned), default=0)
        ring_buffers = [link.host_buffer(largest) for _ in range(RING if unpinned else 0)]
        self._extras = {index: self._parcel(tensors) for index in away if (tensors := extras(index))}
        self._extras_start = max((stored[index].layout.bytes for index in away), default=0)
        size = self._extras_start + max((layout.bytes for layout, _ in self._extras.values()), default=0)
        self._slots = [torch.empty(size, dtype=torch.uint8, device=link.device) for _ in range(SLOTS)]
        self._slot_blocks: dict[tuple[int, BufferLayout, BufferLayout | None], Block] = {}
        self._freed = [link.compute_mark()] * SLOTS
        self._ring = StagingRing(unpinned, ring_buffers, link)
        self._coming = zip(cycle(away), cycle(range(SLOTS)))
        if away:
            self._send_next()

    def __iter__(self) -> Iterator[Block]:
        for index in range(len(self._stored)):
            if index in self._resident:
                yield self._resident[index]
                continue
            while self._next[0] != index:  # the last pass was abandoned
                self._send_next()
            _, slot, arrived = self._next
            self._link.compute_waits(arrived)
            try:
                yield self._block_in(slot, index)
            finally:
                self._freed[slot] = self._link.compute_mark()
            self._send_next()

    def close(self) -> None:
        self._link.finish()  # a copy may still be reading the ring or writing a slot
        self._ring.close()
        self._slots.clear()
        self._slot_blocks.clear()
        self._resident.clear()
        self._extras.clear()
        self._stored = []

    def _parcel(self, tensors: Mapping[str, Tensor]) -> tuple[BufferLayout, Tensor]:
        layout = BufferLayout.of(tensors)
        buffer = self._link.host_buffer(layout.bytes)
        layout.fill(buffer, tensors)
        return layout, buffer

    def _send_next(self) -> None:
        index, slot = next(self._coming)
        stored = self._stored[index]

        def upload(source: Tensor, start: int = 0, size: int = stored.layout.bytes) -> Mark:
            return self._link.upload(self._slots[slot][start : start + size], source[:size], self._freed[slot])

        pinned = stored.buffer if stored.place == Place.PINNED else None
        arrived = self._ring.send(upload) if pinned is None else upload(pinned)
        if index in self._extras:
            layout, buffer = self._extras[index]
            arrived = upload(buffer, self._extras_start, layout.bytes)  # copies finish in order
        self._next = index, slot, arrived

    def _block_in(self, slot: int, index: int) -> Block:
        layout, extra = self._stored[index].layout, self._extras[index][0] if index in self._extras else None
        if (slot, layout, extra) not in self._slot_blocks:
            memory = self._slots[slot]
            tensors = layout.views(memory) | (extra.views(memory[self._extras_start :]) if extra else {})
            self._slot_blocks[slot, layout, extra] = self._build(tensors)
        return self._slot_blocks[slot, layout, extra]


class StagingRing:
    """A thread copies the unpinned blocks, round and round, into a few pinned buffers ahead of their turn."""

    def __init__(self, blocks: list[Stored], buffers: list[Tensor], link: Link) -> None:
        self._link, self._coming = link, cycle(blocks)
        self._reader = ThreadPoolExecutor(1, "weights")
        self._ready: deque[Future[Tensor]] = deque()
        for buffer in buffers:
            self._refill(buffer, None)

    def send(self, upload: Callable[[Tensor], Mark]) -> Mark:
        buffer = self._ready.popleft().result()
        sent = upload(buffer)
        self._refill(buffer, sent)
        return sent

    def close(self) -> None:
        self._reader.shutdown(cancel_futures=True)
        self._ready.clear()

    def _refill(self, buffer: Tensor, sent: Mark) -> None:
        block = next(self._coming)

        def read() -> Tensor:
            self._link.host_waits(sent)
            block.layout.fill(buffer, block.tensors)
            return buffer

        self._ready.append(self._reader.submit(read))
