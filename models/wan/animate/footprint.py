"""What Animate 2 takes beyond a plain Wan job. The sums follow `stream`, `cache` and `attention`."""

from dataclasses import dataclass, field, replace
from math import ceil, prod
from typing import Self

from models.family import Files
from models.footprint import BlockWork, RunOptions, WindowSize
from models.wan.config import TEXT_ROWS, TransformerConfig
from models.wan.footprint import CLIP_TOKENS, FP32, WanFootprint
from shared.memory.driving_cache import DrivingCache
from shared.memory.plan import GIB, RING, SLOTS

RECOMPUTED_SHARES = 0.25, 0.5, 0.75, 1.0  # of the blocks: the choices when the whole cache fits nowhere


@dataclass(frozen=True)
class AnimateFootprint(WanFootprint):
    """The needs of one Animate 2 job. Its latents have one more frame than the video, for the image."""

    driving_cache: DrivingCache = field(default_factory=DrivingCache)

    @classmethod
    def of(cls, config: TransformerConfig, files: Files, window: WindowSize, options: RunOptions) -> Self:
        return super().of(config, files, window._replace(reference_images=1), options)

    def resized(self, window: WindowSize) -> Self:
        return super().resized(window._replace(reference_images=1))

    def alternatives(self) -> list[Self]:
        counts = [0, *(ceil(share * self.transformer.layers) for share in RECOMPUTED_SHARES)]
        caches = [DrivingCache(in_ram, count) for count in counts for in_ram in (False, True)]
        return [replace(self, driving_cache=cache) for cache in caches]

    def details(self) -> list[str]:
        cache = self.driving_cache
        parts = []
        if self._cached_layers:
            parts.append(f"{self._cache_bytes / GIB:.1f} GiB {'in RAM' if cache.in_ram else 'on the device'}")
        if cache.recomputed:
            parts.append(f"no room for {cache.recomputed} blocks, which run twice in each pass")
        return [f"Driving video's cache: {'; '.join(parts)}"]

    @property
    def _driving_tokens(self) -> int:
        """The most that any driving video has. It takes the requested area, whose sides the job's size rounds down."""
        frames, rows, columns = self.grid
        return (frames - 1) * (rows + 1) * (columns + 1)

    @property
    def _rows_bytes(self) -> int:
        """One block's entry in the cache, without its scales."""
        return self._driving_tokens * self.transformer.dim * self.linear_bytes

    @property
    def _cached_layers(self) -> int:
        return self.transformer.layers - self.driving_cache.recomputed

    @property
    def _cache_bytes(self) -> int:
        return self._cached_layers * self._rows_bytes

    @property
    def host_bytes(self) -> int:
        return self._cache_bytes + RING * self._rows_bytes if self.driving_cache.in_ram else 0

    def to_denoise(self, chunk: int, lanes: int) -> int:
        frames, rows, columns = self.grid
        frame_tokens = rows * columns
        chunk = max(chunk, frame_tokens)
        driving_chunk = chunk * self._driving_tokens // ((frames - 1) * frame_tokens)
        # The driving K and V of a chunk's frames, and their 8-bit copies.
        driving_keys = driving_chunk * self.transformer.dim * (2 * self.compute_bytes + 2)
        return super().to_denoise(chunk, lanes) + driving_keys + self._stream_bytes + self._cache_on_device

    @property
    def _stream_bytes(self) -> int:
        """The driving stream's residual, its rotary table and its contexts."""
        config = self.transformer
        residual = FP32 * self._driving_tokens * config.dim
        rope = FP32 * self._driving_tokens * config.dim // config.heads
        return residual + rope + (TEXT_ROWS + CLIP_TOKENS) * config.dim * self.compute_bytes

    @property
    def _cache_on_device(self) -> int:
        """The cache or its slots, and the entries that are not kept: the last block's lives until the next is made."""
        cache = self.driving_cache
        kept = SLOTS if cache.in_ram else self._cached_layers
        passing = 2 if cache.recomputed else 0
        scales = FP32 * self._driving_tokens * self.transformer.layers
        return (kept + passing) * self._rows_bytes + scales

    def block_work(self) -> BlockWork:
        """With the driving stream's work, which a cached block does once a window, spread over all passes."""
        plain = super().block_work()
        layers = self.transformer.layers
        driving_runs = (self.driving_cache.recomputed + self._cached_layers / (self.steps * self.passes)) / layers
        runs = 1 + driving_runs
        numbers = self.tokens * self.transformer.dim
        return BlockWork(
            self_attention=int(runs * plain.self_attention) + 4 * numbers * prod(self.grid[1:]),
            cross_attention=int(runs * plain.cross_attention),
            linears=int(runs * plain.linears) + 4 * numbers * self.transformer.dim,
            traffic=int(runs * plain.traffic),
        )
