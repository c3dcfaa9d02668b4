"""Block streaming: runs a model whose blocks do not all fit on the GPU.

The blocks that are not resident take turns in two fixed buffers on the GPU, the slots. While a block computes in one
slot, the next is copied into the other. A block in pinned RAM is copied directly, and any other through `StagingRing`.
"""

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
    """The model's blocks in order, each ready on the device when it is yielded.

    Iterate once for each pass, and use each block before taking the next. Close the stream to free the slots.

    `build` makes a block from its tensors, without copying them. `extras` gives the tensors that join or replace those
    of a block, such as a LoRA's. They are uploaded separately, into the slot after the block's own weights.
    They are left in `kept`, by block. A later stream that is given the same `kept` does not ask for them again.
    """

    def __init__(
        self,
        stored: list[Stored],
        link: Link,
        build: Callable[[Mapping[str, Tensor]], Block],
        extras: Callable[[int], Mapping[str, Tensor]] = lambda index: {},
        kept: dict[int, Stored] | None = None,
    ) -> None:
        self._stored = stored
        self._link = link
        self._build = build
        streamed = [index for index, block in enumerate(stored) if block.place != Place.DEVICE]
        # Allocate the ring's buffers before those of the extras: if pinned RAM is scarce, the ring needs it most.
        unpinned = [block for block in stored if block.place < Place.PINNED]
        largest = max((block.layout.bytes for block in unpinned), default=0)
        ring_buffers = [link.host_buffer(largest) for _ in range(RING if unpinned else 0)]
        kept = {} if kept is None else kept
        for index, block in enumerate(stored):
            if index not in kept:
                kept[index] = self._beside(block, extras(index))
        self._resident = {
            index: build({**block.tensors, **kept[index].tensors})
            for index, block in enumerate(stored)
            if block.place == Place.DEVICE
        }
        self._extras = {
            index: (kept[index].layout, buffer) for index in streamed if (buffer := kept[index].buffer) is not None
        }

        self._extras_start = max((stored[index].layout.bytes for index in streamed), default=0)
        slot_bytes = self._extras_start + max((layout.bytes for layout, _ in self._extras.values()), default=0)
        self._slots = [torch.empty(slot_bytes, dtype=torch.uint8, device=link.device) for _ in range(SLOTS)]
        self._slot_blocks: dict[tuple[int, BufferLayout, BufferLayout | None], Block] = {}
        self._freed = [link.compute_mark()] * SLOTS  # for each slot, the event after which it may be overwritten

        self._ring = StagingRing(unpinned, ring_buffers, link)
        self._upcoming = zip(cycle(streamed), cycle(range(SLOTS)))  # each block's index and slot, pass after pass
        if streamed:
            self._upload_next()

    def __iter__(self) -> Iterator[Block]:
        for index in range(len(self._stored)):
            if index in self._resident:
                yield self._resident[index]
                continue
            while self._in_flight[0] != index:  # the previous pass was abandoned midway, so skip ahead
                self._upload_next()
            _, slot, arrived = self._in_flight
            self._link.compute_waits(arrived)
            try:
                yield self._block_in(slot, index)
            finally:
                self._freed[slot] = self._link.compute_mark()
            self._upload_next()

    def close(self) -> None:
        self._link.finish()  # a copy may still be reading the ring or writing a slot
        self._ring.close()
        self._slots.clear()
        self._slot_blocks.clear()
        self._resident.clear()
        self._extras.clear()
        self._stored = []

    def _beside(self, block: Stored, extras: Mapping[str, Tensor]) -> Stored:
        """A block's extras: left on the device if it is resident, and otherwise copied into one host buffer."""
        layout = BufferLayout.of(extras)
        if block.place == Place.DEVICE or not extras:
            return Stored(Place.DEVICE, layout, extras)
        buffer = self._link.host_buffer(layout.bytes)
        return Stored(Place.PINNED, layout, layout.fill(buffer, extras), buffer)

    def _upload_next(self) -> None:
        """Starts copying the next streamed block, and its extras, into its slot."""
        index, slot = next(self._upcoming)
        stored = self._stored[index]

        def upload(source: Tensor, start: int = 0, size: int = stored.layout.bytes) -> Mark:
            return self._link.upload(self._slots[slot][start : start + size], source[:size], self._freed[slot])

        pinned = stored.buffer if stored.place == Place.PINNED else None
        arrived = self._ring.send(upload) if pinned is None else upload(pinned)
        if index in self._extras:
            layout, buffer = self._extras[index]
            arrived = upload(buffer, self._extras_start, layout.bytes)  # copies finish in order, so this covers both
        self._in_flight = index, slot, arrived

    def _block_in(self, slot: int, index: int) -> Block:
        """The block object that views this slot. Blocks with equal layouts share one, and so share a CUDA graph."""
        layout = self._stored[index].layout
        extras_layout = self._extras[index][0] if index in self._extras else None
        key = slot, layout, extras_layout
        if key not in self._slot_blocks:
            memory = self._slots[slot]
            tensors = layout.views(memory)
            if extras_layout:
                tensors |= extras_layout.views(memory[self._extras_start :])
            self._slot_blocks[key] = self._build(tensors)
        return self._slot_blocks[key]


class StagingRing:
    """A few pinned buffers, into which a thread copies the unpinned blocks ahead of their turn, pass after pass."""

    def __init__(self, blocks: list[Stored], buffers: list[Tensor], link: Link) -> None:
        self._link = link
        self._upcoming = cycle(blocks)
        self._reader = ThreadPoolExecutor(1, "weights")
        self._ready: deque[Future[Tensor]] = deque()
        for buffer in buffers:
            self._refill(buffer, None)

    def send(self, upload: Callable[[Tensor], Mark]) -> Mark:
        """Waits until the next block is staged, passes its buffer to `upload`, and returns the upload's mark."""
        buffer = self._ready.popleft().result()
        sent = upload(buffer)
        self._refill(buffer, sent)
        return sent

    def close(self) -> None:
        self._reader.shutdown(cancel_futures=True)
        self._ready.clear()

    def _refill(self, buffer: Tensor, sent: Mark) -> None:
        """Has the thread stage the next block in `buffer`, once the upload that ends at `sent` has read it."""
        block = next(self._upcoming)

        def read() -> Tensor:
            self._link.host_waits(sent)
            block.layout.fill(buffer, block.tensors)
            return buffer

        self._ready.append(self._reader.submit(read))
