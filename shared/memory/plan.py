"""How to fit a job into given VRAM and RAM. Pure arithmetic on bytes, with no torch."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

MIB, GIB = 2**20, 2**30
SLOTS = 2  # on the device: one computes while the other fills
RING = 2  # pinned buffers through which unpinned blocks reach the slots
CUDA_CONTEXT = 896 * MIB  # the driver's and the libraries' own, outside PyTorch's allocator
PROCESS_RAM = 5 * GIB // 2  # Python, the libraries, the VAE's weights and the video encoder
FULL_SPEED_CHUNK = 8192  # smaller chunks leave parts of a large card idle
LARGEST_CHUNK = 32768  # larger ones are no faster
SMALLEST_CHUNK = 512
HIDDEN_TRANSFER_TOKENS = 16384  # from here on one pass computes for longer than its block takes to arrive
MOST_STRIPS = 16


class Needs(Protocol):
    """What a model wants of the device, in bytes, besides its blocks."""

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
    vram: int
    ram: int
    context: int = 0  # the part of `vram` that tensors cannot use
    unified: bool = False  # the device's memory is the RAM, so pinning would gain nothing
    pinnable: int | None = None  # the most of `ram` that may be pinned, where the system limits that


@dataclass(frozen=True)
class MemoryPlan:
    resident: int  # blocks on the device
    pinned: int  # blocks in pinned RAM
    mapped: int  # blocks read from disk, through whatever cache the system keeps
    chunk: int
    together: bool  # both guidance passes use each block while it is there, and share the first's self-attention
    strips: int
    vram: int  # the predicted peaks
    ram: int
    keeps_text_keys: bool = False  # every block's keys and values of the prompts, from step to step
    pageable: int = 0  # blocks in ordinary RAM, as the system would not pin them
    pinned_bytes: int = 0  # the predicted peak, of blocks, LoRAs and the ring


class _InRam(NamedTuple):
    """Where the blocks that are not resident live, and how many bytes of RAM that takes."""

    pinned: int
    pageable: int
    mapped: int
    bytes: int
    pinned_bytes: int


def fit(needs: Needs, budget: Budget, may_stream: bool = True) -> MemoryPlan | None:
    """The fastest plan within the budget, or None.

    Streaming hides behind compute, while small chunks and strips cost time. So those are settled first, and resident
    blocks get what is left.
    """
    if budget.ram < PROCESS_RAM and not budget.unified:
        return None
    room, chunks = budget.vram - budget.context, _chunks(needs.tokens)
    comfortable = [chunk for chunk in chunks if chunk > FULL_SPEED_CHUNK // 2 or chunk == needs.tokens]
    beside_blocks = room - needs.blocks * needs.block_bytes
    if plan := _resident(needs, budget, beside_blocks, comfortable, 1 if may_stream else MOST_STRIPS):
        return plan
    streamed = _streamed(needs, budget, room, chunks) if may_stream else None
    return streamed or _resident(needs, budget, beside_blocks, chunks, MOST_STRIPS)


def _chunks(tokens: int) -> list[int]:
    """Sizes that split the tokens evenly, largest first."""
    sizes, limit = [], LARGEST_CHUNK
    while limit >= SMALLEST_CHUNK:
        count = -(-tokens // limit)
        sizes.append(min(-(-tokens // (count * 128)) * 128, tokens))
        limit //= 2
    return sorted(set(sizes), reverse=True)


def _fewest_strips(needs: Needs, room: int, most: int) -> int | None:
    return next((strips for strips in range(1, most + 1) if needs.to_decode(strips) <= room), None)


def _resident(needs: Needs, budget: Budget, room: int, chunks: list[int], most_strips: int) -> MemoryPlan | None:
    chunk = next((chunk for chunk in chunks if needs.to_denoise(chunk, 1) <= room), None)
    strips = _fewest_strips(needs, room, most_strips)
    if chunk is None or strips is None or needs.to_prepare() > room:
        return None
    # Spare memory buys two small savings. A short clip forgoes the first, as it would have twice the graphs to record.
    together = needs.passes > 1 and needs.tokens >= HIDDEN_TRANSFER_TOKENS and needs.to_denoise(chunk, 2) <= room
    denoising = needs.to_denoise(chunk, 1 + together)
    keeps = denoising + needs.text_keys_bytes <= room
    working = max(needs.to_prepare(), denoising + keeps * needs.text_keys_bytes, needs.to_decode(strips))
    vram = budget.context + needs.blocks * needs.block_bytes + working
    return MemoryPlan(needs.blocks, 0, 0, chunk, together, strips, vram, PROCESS_RAM, keeps)


def _streamed(needs: Needs, budget: Budget, room: int, chunks: list[int]) -> MemoryPlan | None:
    size, strips = needs.block_bytes, _fewest_strips(needs, room, MOST_STRIPS)
    if strips is None or needs.to_prepare() > room:
        return None

    def with_lanes(lanes: int, sizes: list[int]) -> MemoryPlan | None:
        chunk = next((chunk for chunk in sizes if needs.to_denoise(chunk, lanes) + SLOTS * size <= room), None)
        if chunk is None:
            return None
        working = max(needs.to_prepare(), needs.to_denoise(chunk, lanes) + SLOTS * size, needs.to_decode(strips))
        resident = min((room - working) // size, needs.blocks)
        away = _in_ram(needs, budget, needs.blocks - resident)
        ram = PROCESS_RAM + away.bytes
        if ram > budget.ram and not budget.unified:
            return None
        vram = budget.context + resident * size + working
        memory = MemoryPlan(resident, away.pinned, away.mapped, chunk, lanes > 1, strips, vram, ram)
        return replace(memory, pageable=away.pageable, pinned_bytes=away.pinned_bytes)

    sizes = [chunk for chunk in chunks if chunk <= 2 * FULL_SPEED_CHUNK]
    in_turn = with_lanes(1, sizes)
    if in_turn and needs.passes > 1 and (in_turn.mapped or needs.tokens < HIDDEN_TRANSFER_TOKENS):
        return with_lanes(needs.passes, [c for c in sizes if c >= min(in_turn.chunk, FULL_SPEED_CHUNK // 4)]) or in_turn
    return in_turn


def _in_ram(needs: Needs, budget: Budget, blocks: int) -> _InRam:
    """As many blocks as may be pinned, then as many as ordinary RAM holds. The rest stay in their files."""
    spare = 0 if budget.unified else budget.ram - PROCESS_RAM
    pinnable = spare if budget.pinnable is None else min(budget.pinnable, spare)
    if (everything := blocks * needs.block_bytes) <= pinnable:
        return _InRam(blocks, 0, 0, everything, everything)
    weights = needs.block_bytes - needs.lora_bytes
    ring_and_loras = RING * needs.block_bytes + blocks * needs.lora_bytes
    held = min(max(spare - ring_and_loras, 0) // weights, blocks)
    pinned = max(pinnable - ring_and_loras, 0) // weights
    pinned_bytes = min(ring_and_loras + pinned * weights, pinnable)
    return _InRam(pinned, held - pinned, blocks - held, ring_and_loras + held * weights, pinned_bytes)
