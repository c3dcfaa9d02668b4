"""How to fit a job into given VRAM and RAM. Pure arithmetic on bytes, with no torch.

A block of the transformer is either resident on the device, or streamed to it at each pass from RAM or from disk.
Tokens go through a block in chunks, and frames through the VAE in strips, so that their temporaries stay small.
"""

from dataclasses import dataclass
from math import ceil
from typing import NamedTuple, Protocol

MIB = 2**20
GIB = 2**30
SLOTS = 2  # buffers for streamed blocks on the device: one computes while the other fills
RING = 2  # pinned buffers through which unpinned blocks reach the slots
CUDA_CONTEXT = 896 * MIB  # the driver's and the libraries' own, outside PyTorch's allocator
PROCESS_RAM = 5 * GIB // 2  # Python, the libraries, the VAE's weights and the video encoder
FULL_SPEED_CHUNK = 8192  # smaller chunks leave parts of a large card idle
LARGEST_CHUNK = 32768  # larger ones are no faster
SMALLEST_CHUNK = 512
CHUNK_MULTIPLE = 128
HIDDEN_TRANSFER_TOKENS = 16384  # from this many tokens on, a block's compute hides the next block's transfer
MOST_STRIPS = 16


class Needs(Protocol):
    """A job's memory requirements. `models.footprint.Footprint` says what each member means."""

    @property
    def tokens(self) -> int: ...
    @property
    def passes(self) -> int: ...
    @property
    def blocks(self) -> int: ...
    @property
    def block_bytes(self) -> int: ...
    @property
    def lora_bytes(self) -> int: ...  # the part of `block_bytes` that is pinned wherever the block itself lives
    @property
    def text_keys_bytes(self) -> int: ...
    def to_prepare(self) -> int: ...
    def to_denoise(self, chunk: int, lanes: int) -> int: ...
    def to_decode(self, strips: int) -> int: ...


@dataclass(frozen=True)
class Budget:
    """The bytes that a job may use."""

    vram: int
    ram: int
    context: int = 0  # the part of `vram` that tensors cannot use
    unified: bool = False  # the device's memory is the RAM, so pinning would gain nothing
    pinnable: int | None = None  # the most of `ram` that may be pinned, where the system limits that


@dataclass(frozen=True)
class MemoryPlan:
    """Where a job's blocks live, and how finely its work is divided."""

    resident: int  # blocks on the device
    pinned: int  # blocks in pinned RAM
    mapped: int  # blocks read from disk, through whatever cache the system keeps
    chunk: int  # tokens that go through a block at once
    together: bool  # each block runs all guidance passes in turn, and they share the first block's self-attention
    strips: int  # how many strips the VAE decodes each frame in
    vram: int  # the predicted peak
    ram: int  # the predicted peak
    keeps_text_keys: bool = False  # cache every block's cross-attention K and V of the prompts across steps
    pageable: int = 0  # blocks in ordinary RAM, as the system would not pin them
    pinned_bytes: int = 0  # the predicted peak of pinned RAM: blocks, LoRAs and the staging ring


class _InRam(NamedTuple):
    """Where the blocks that are not resident live, and how many bytes of RAM that takes."""

    pinned: int
    pageable: int
    mapped: int
    bytes: int
    pinned_bytes: int


def fit(needs: Needs, budget: Budget, may_stream: bool = True) -> MemoryPlan | None:
    """The fastest plan within the budget, or None.

    Streaming overlaps with compute, whereas small chunks and many strips cost time.
    So the chunk size and the strips are chosen first, and resident blocks get the VRAM that is left.
    """
    if budget.ram < PROCESS_RAM and not budget.unified:
        return None
    room = budget.vram - budget.context
    room_beside_blocks = room - needs.blocks * needs.block_bytes
    chunks = _chunk_sizes(needs.tokens)
    fast_chunks = [chunk for chunk in chunks if chunk > FULL_SPEED_CHUNK // 2 or chunk == needs.tokens]

    plan = _all_resident(needs, budget, room_beside_blocks, fast_chunks, most_strips=1 if may_stream else MOST_STRIPS)
    if not plan and may_stream:
        plan = _streamed(needs, budget, room, chunks)
    return plan or _all_resident(needs, budget, room_beside_blocks, chunks, MOST_STRIPS)


def _chunk_sizes(tokens: int) -> list[int]:
    """Sizes that split the tokens evenly, largest first."""
    sizes = set()
    limit = LARGEST_CHUNK
    while limit >= SMALLEST_CHUNK:
        count = ceil(tokens / limit)
        size = ceil(tokens / (count * CHUNK_MULTIPLE)) * CHUNK_MULTIPLE
        sizes.add(min(size, tokens))
        limit //= 2
    return sorted(sizes, reverse=True)


def _largest_chunk(needs: Needs, room: int, chunks: list[int], lanes: int) -> int | None:
    return next((chunk for chunk in chunks if needs.to_denoise(chunk, lanes) <= room), None)


def _fewest_strips(needs: Needs, room: int, most: int) -> int | None:
    return next((strips for strips in range(1, most + 1) if needs.to_decode(strips) <= room), None)


def _all_resident(needs: Needs, budget: Budget, room: int, chunks: list[int], most_strips: int) -> MemoryPlan | None:
    """A plan with every block on the device. `room` is what they leave free."""
    chunk = _largest_chunk(needs, room, chunks, lanes=1)
    strips = _fewest_strips(needs, room, most_strips)
    if chunk is None or strips is None or needs.to_prepare() > room:
        return None

    # Spare VRAM goes to two small speed-ups: running the guidance passes together, then caching the prompts' K and V.
    # A short clip skips the first, which would double the CUDA graphs to capture.
    together = needs.passes > 1 and needs.tokens >= HIDDEN_TRANSFER_TOKENS and needs.to_denoise(chunk, 2) <= room
    denoising = needs.to_denoise(chunk, 2 if together else 1)
    keeps_text_keys = denoising + needs.text_keys_bytes <= room
    if keeps_text_keys:
        denoising += needs.text_keys_bytes

    working = max(needs.to_prepare(), denoising, needs.to_decode(strips))
    return MemoryPlan(
        resident=needs.blocks,
        pinned=0,
        mapped=0,
        chunk=chunk,
        together=together,
        strips=strips,
        vram=budget.context + needs.blocks * needs.block_bytes + working,
        ram=PROCESS_RAM,
        keeps_text_keys=keeps_text_keys,
    )


def _streamed(needs: Needs, budget: Budget, room: int, chunks: list[int]) -> MemoryPlan | None:
    """A plan that streams the blocks that do not fit."""
    strips = _fewest_strips(needs, room, MOST_STRIPS)
    if strips is None or needs.to_prepare() > room:
        return None
    chunks = [chunk for chunk in chunks if chunk <= 2 * FULL_SPEED_CHUNK]
    in_turn = _streamed_in_lanes(needs, budget, room, chunks, strips, lanes=1)
    if in_turn is None or needs.passes == 1:
        return in_turn
    if not in_turn.mapped and needs.tokens >= HIDDEN_TRANSFER_TOKENS:
        return in_turn

    # The card would wait for its blocks, so let the passes share each transfer, unless the chunks get too small.
    smallest = min(in_turn.chunk, FULL_SPEED_CHUNK // 4)
    chunks = [chunk for chunk in chunks if chunk >= smallest]
    return _streamed_in_lanes(needs, budget, room, chunks, strips, lanes=needs.passes) or in_turn


def _streamed_in_lanes(
    needs: Needs, budget: Budget, room: int, chunks: list[int], strips: int, lanes: int
) -> MemoryPlan | None:
    """A streaming plan in which `lanes` guidance passes run together."""
    slots = SLOTS * needs.block_bytes
    chunk = _largest_chunk(needs, room - slots, chunks, lanes)
    if chunk is None:
        return None
    working = max(needs.to_prepare(), needs.to_denoise(chunk, lanes) + slots, needs.to_decode(strips))
    resident = min((room - working) // needs.block_bytes, needs.blocks)
    streamed = _in_ram(needs, budget, needs.blocks - resident)
    ram = PROCESS_RAM + streamed.bytes
    if ram > budget.ram and not budget.unified:
        return None
    return MemoryPlan(
        resident=resident,
        pinned=streamed.pinned,
        pageable=streamed.pageable,
        mapped=streamed.mapped,
        chunk=chunk,
        together=lanes > 1,
        strips=strips,
        vram=budget.context + resident * needs.block_bytes + working,
        ram=ram,
        pinned_bytes=streamed.pinned_bytes,
    )


def _in_ram(needs: Needs, budget: Budget, blocks: int) -> _InRam:
    """Places the streamed blocks: as many as may be pinned, then as many as ordinary RAM holds, the rest on disk."""
    spare = 0 if budget.unified else budget.ram - PROCESS_RAM
    pinnable = spare if budget.pinnable is None else min(budget.pinnable, spare)
    all_bytes = blocks * needs.block_bytes
    if all_bytes <= pinnable:
        return _InRam(pinned=blocks, pageable=0, mapped=0, bytes=all_bytes, pinned_bytes=all_bytes)

    weight_bytes = needs.block_bytes - needs.lora_bytes
    always_pinned = RING * needs.block_bytes + blocks * needs.lora_bytes
    in_ram = min(max(spare - always_pinned, 0) // weight_bytes, blocks)
    pinned = max(pinnable - always_pinned, 0) // weight_bytes
    return _InRam(
        pinned=pinned,
        pageable=in_ram - pinned,
        mapped=blocks - in_ram,
        bytes=always_pinned + in_ram * weight_bytes,
        pinned_bytes=min(always_pinned + pinned * weight_bytes, pinnable),
    )
