"""What Animate 2 keeps of its driving stream from step to step: the input of each block's self-attention.

K and V follow from that input by two linears. It is half their size, and with 8-bit linears a quarter. Nothing is lost
by that, since it is kept in the very form in which those linears take it.
"""

from functools import partial

import torch
from torch import Tensor

from shared.kernels.plain import Rows
from shared.memory.buffer import BufferLayout
from shared.memory.link import Link, Mark
from shared.memory.pinning import ordinary_buffer
from shared.memory.plan import RING, SLOTS
from shared.memory.store import Place, Stored
from shared.memory.stream import StagingRing


class DeviceCache:
    """A cache that stays on the device."""

    def __init__(self) -> None:
        self._rows: dict[int, Rows] = {}

    def __contains__(self, layer: int) -> bool:
        return layer in self._rows

    def put(self, layer: int, rows: Rows, ready: Mark) -> None:
        """Keeps a block's rows, which are computed once `ready` is reached."""
        self._rows[layer] = rows

    def get(self, layer: int) -> Rows:
        """A block's rows on the device. Queue all work on them before the next call."""
        return self._rows[layer]

    def close(self) -> None:
        self._rows.clear()


class HostCache(DeviceCache):
    """A cache in ordinary RAM, which leaves the scarce pinned RAM to the weights. Only the rows' scales stay behind.

    It streams as unpinned blocks do, through a ring of pinned buffers and two slots. The host runs one block ahead of
    the device, so a block's rows arrive in one slot while the other is in use. Blocks must be read in the order in
    which they were put, pass after pass.
    """

    def __init__(self, link: Link) -> None:
        super().__init__()
        self._link = link
        self._pinned: list[Tensor] = []
        self._ring: StagingRing | None = None  # from the first `get` on
        self._slots: list[Tensor] = []
        self._freed: list[Mark] = []  # for each slot, the mark after which it may be overwritten
        self._in_use = 0

    def put(self, layer: int, rows: Rows, ready: Mark) -> None:
        link = self._link
        size = rows.data.nbytes
        if not self._pinned:
            self._pinned = [link.host_buffer(size) for _ in range(RING)]
        staged = self._pinned[0]
        link.host_waits(link.upload(staged, _as_bytes(rows.data), ready))  # the link copies in either direction
        self._rows[layer] = rows._replace(data=_viewed_like(ordinary_buffer(size).copy_(staged), rows.data))

    def get(self, layer: int) -> Rows:
        link = self._link
        rows = self._rows[layer]
        if self._ring is None:
            self._slots = [torch.empty(rows.data.nbytes, dtype=torch.uint8, device=link.device) for _ in range(SLOTS)]
            self._freed = [link.compute_mark()] * SLOTS
            self._ring = StagingRing([_as_stored(kept.data) for kept in self._rows.values()], self._pinned, link)
        self._freed[self._in_use] = link.compute_mark()
        self._in_use = (self._in_use + 1) % SLOTS
        slot = self._slots[self._in_use]
        link.compute_waits(self._ring.send(partial(link.upload, slot, after=self._freed[self._in_use])))
        return rows._replace(data=_viewed_like(slot, rows.data))

    def close(self) -> None:
        self._link.finish()  # a copy may still be reading the ring or writing a slot
        if self._ring:
            self._ring.close()
        self._ring = None
        self._pinned = []
        self._slots = []
        super().close()


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8).flatten()


def _viewed_like(buffer: Tensor, tensor: Tensor) -> Tensor:
    return buffer.view(tensor.dtype).view(tensor.shape)


def _as_stored(tensor: Tensor) -> Stored:
    tensors = {"rows": _as_bytes(tensor)}
    return Stored(Place.PAGEABLE, BufferLayout.of(tensors), tensors)
