"""Blocks that are not resident pass through two fixed slots, each arriving while the one before computes."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import cycle
from typing import Generic, TypeVar

import torch
from torch import Tensor

from shared.memory.link import Link, Mark
from shared.memory.parcel import Layout
from shared.memory.plan import RING, SLOTS
from shared.memory.store import Place, Stored

Block = TypeVar("Block")


class BlockStream(Generic[Block]):
    """Iterate once a pass, and use each block before taking the next. Close it to free the slots."""

    def __init__(self, stored: list[Stored], link: Link, build: Callable[[Mapping[str, Tensor]], Block]) -> None:
        self._stored, self._link, self._build = stored, link, build
        self._resident = {i: build(block.tensors) for i, block in enumerate(stored) if block.place == Place.DEVICE}
        away = [block for block in stored if block.place != Place.DEVICE]
        size = max((block.layout.bytes for block in away), default=0)
        self._slots = [torch.empty(size, dtype=torch.uint8, device=link.device) for _ in range(SLOTS)]
        self._slot_blocks: dict[tuple[int, Layout], Block] = {}
        self._freed = [link.compute_mark()] * SLOTS
        self._ring = Ring([block for block in away if block.place == Place.FILE], link)
        self._coming = zip(cycle(away), cycle(range(SLOTS)))
        if away:
            self._send_next()

    def __iter__(self) -> Iterator[Block]:
        for index, stored in enumerate(self._stored):
            if index in self._resident:
                yield self._resident[index]
                continue
            while self._next[0] is not stored:  # the last pass was abandoned
                self._send_next()
            _, slot, arrived = self._next
            self._link.compute_waits(arrived)
            try:
                yield self._block_in(slot, stored.layout)
            finally:
                self._freed[slot] = self._link.compute_mark()
            self._send_next()

    def close(self) -> None:
        self._link.finish()  # a copy may still be reading the ring or writing a slot
        self._ring.close()
        self._slots.clear()
        self._slot_blocks.clear()
        self._resident.clear()
        self._stored = []

    def _send_next(self) -> None:
        stored, slot = next(self._coming)
        size = stored.layout.bytes

        def upload(source: Tensor) -> Mark:
            return self._link.upload(self._slots[slot][:size], source[:size], self._freed[slot])

        self._next = stored, slot, self._ring.send(upload) if stored.buffer is None else upload(stored.buffer)

    def _block_in(self, slot: int, layout: Layout) -> Block:
        if (slot, layout) not in self._slot_blocks:
            self._slot_blocks[slot, layout] = self._build(layout.views(self._slots[slot]))
        return self._slot_blocks[slot, layout]


class Ring:
    """A thread reads the blocks that live in files, round and round, into a few pinned buffers ahead of their turn."""

    def __init__(self, blocks: list[Stored], link: Link) -> None:
        self._link, self._coming = link, cycle(blocks)
        self._reader = ThreadPoolExecutor(1, "weights")
        self._ready: deque[Future[Tensor]] = deque()
        for _ in range(RING if blocks else 0):
            self._refill(link.host_buffer(max(block.layout.bytes for block in blocks)), None)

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
