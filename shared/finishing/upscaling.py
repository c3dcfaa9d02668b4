"""Brings frames to an exact size through an upscaling network, in tiles that fit a memory budget."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import torch

from shared.errors import UserError
from shared.finishing.resizing import Box, Crop, Size, centre_crop, lanczos, needed_region, size_of
from shared.finishing.tiles import Tile
from shared.finishing.upscaler_loading import load_network
from shared.memory.device import recognising_oom, release

OnTile = Callable[[int, int], None]  # is given how many of a frame's tiles are done, and how many there are


class Upscaler:
    """An upscaling network that stays on a device until it is dropped, and takes at most `budget` bytes there.

    Unless `dtype` says otherwise, it runs in fp16 on CUDA and in fp32 elsewhere.
    """

    def __init__(self, file: Path, device: torch.device, budget: int, dtype: torch.dtype | None = None) -> None:
        self._file = file
        self._device = device
        self._budget = budget
        self._load(dtype or (torch.float16 if device.type == "cuda" else torch.float32))

    def upscale(self, frames: Iterable[np.ndarray], size: Size, on_tile: OnTile | None = None) -> Iterator[np.ndarray]:
        """Yields each frame at exactly this size. The network runs only on the part that the centre crop keeps.

        `on_tile` may raise, to cancel. Its count starts again if a frame has to be redone.
        """
        for frame in frames:
            source = size_of(frame)
            region = needed_region(source, size)
            enlarged = self._enlarge(frame, region, on_tile)
            origin = (region.left, region.top) * 2
            scale = self._network.layout.scale
            edges = ((edge - start) * scale for edge, start in zip(centre_crop(source, size), origin, strict=True))
            yield lanczos(enlarged, Crop(*edges), size)

    def _load(self, dtype: torch.dtype) -> None:
        self._network = load_network(self._file, self._device, dtype)
        self._most_pixels = self._network.layout.most_pixels(self._budget, half=self._network.dtype.itemsize == 2)

    def _enlarge(self, frame: np.ndarray, region: Box, on_tile: OnTile | None) -> np.ndarray:
        """A region at the network's scale. Halves the tiles after an OOM, and moves to fp32 after an overflow."""
        failed: list[Tile] = []
        while True:
            tiles = self._network.layout.tiling.split(size_of(frame), region, self._most_pixels)
            if tiles == failed:
                raise UserError(
                    f'The card ran out of memory even on the smallest tiles of "{self._file.name}". '
                    "Close other programs that use it, or use the lanczos upscaler."
                )
            try:
                with recognising_oom():
                    return self._run_tiles(frame, region, tiles, on_tile)
            except torch.OutOfMemoryError:
                failed = tiles
                self._most_pixels = max(tile.pixels for tile in tiles) // 2
            except FloatingPointError as error:
                if self._network.dtype == torch.float32:
                    raise UserError(
                        f'The upscaler gave values that are not numbers, so "{self._file}" may be damaged. '
                        "Download it again, or use the lanczos upscaler."
                    ) from error
                self._load(torch.float32)
            release(self._device)  # only here, since the exception kept the failed attempt's tensors alive

    def _run_tiles(self, frame: np.ndarray, region: Box, tiles: list[Tile], on_tile: OnTile | None) -> np.ndarray:
        scale = self._network.layout.scale
        width, height = region.size
        enlarged = np.empty((height * scale, width * scale, 3), np.uint8)
        for done, tile in enumerate(tiles, start=1):
            enlarged[tile.core.within(region, scale).slices] = self._run_tile(frame, tile)
            if on_tile:
                on_tile(done, len(tiles))
        return enlarged

    @torch.inference_mode()
    def _run_tile(self, frame: np.ndarray, tile: Tile) -> np.ndarray:
        """The tile's core, enlarged. Raises `FloatingPointError` if it is not finite."""
        network = self._network
        image = torch.from_numpy(frame[tile.window.slices].copy()).to(self._device)
        image = image[None].permute(0, 3, 1, 2).to(network.dtype).div_(255)  # channels-last, as frames already are
        core = tile.core.within(tile.window, network.layout.scale)
        result = network.run(image)[0].permute(1, 2, 0)[core.slices].float()
        if not result.sum().isfinite():
            raise FloatingPointError
        return result.clamp_(0, 1).mul_(255).round_().byte().cpu().numpy()
