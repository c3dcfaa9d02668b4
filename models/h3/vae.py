"""H3's video VAE: diffusers' model, run on the weights in their file, with frames leaving as they are decoded.

Its tiles are part of the model, since the decoder's positions are relative to a tile. So they are never resized to
save memory. With more than one strip, the decoder's 5 GB of blocks come to the device one at a time instead.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers import AutoencoderKLMiniMaxH3
from torch import Tensor, nn

from models.h3.config import STRIDE
from models.h3.part_sizes import TILE, TILE_OVERLAP, WINDOW, tiles_at_once
from models.h3.vae_config import (
    HEAD_WIDTH,
    SPACE_FACTORS,
    TIME_FACTORS,
    TIME_STRIDE,
    VideoVaeConfig,
    read_video_config,
    video_pieces,
)
from models.h3.vae_statistics import read_statistics
from models.runtime import OnProgress
from shared.errors import UserError
from shared.kernels.plain import Kernels
from shared.weights.checkpoint import map_tensors
from shared.weights.header import read_config
from shared.weights.on_demand import WeightReader, loaded
from shared.weights.row_cuts import renamed_weights
from shared.weights.stored import is_companion

_PIXEL_MEAN = 0.485, 0.456, 0.406  # ImageNet's
_PIXEL_STD = 0.229, 0.224, 0.225
_KEYFRAME_SEED = 42  # a keyframe's latents are a sample, and always the same one
_WINDOW_STEP = 5  # latent frames
# Of the 28 frames that a window gives, these are new, and those fade into the next window's first.
_KEPT = slice(3, 20)
_FADING = slice(23, 28)
_BLOCKS = "decoder.transformer_blocks"


class VideoVae:
    """See `models.runtime.VideoVae`. It holds no weights between calls, on the device or in RAM."""

    stride = STRIDE
    time_stride = TIME_STRIDE

    def __init__(self, path: Path, device: torch.device, dtype: torch.dtype) -> None:
        self._path = path
        self._device = device
        config = read_video_config(path)
        stored = map_tensors(path)
        self._tensors = renamed_weights(stored, {name: video_pieces(name) for name in stored if not is_companion(name)})
        self._mean, self._std = (values.view(-1, 1, 1, 1) for values in read_statistics(path, stored))
        # The decoder is made for fp16, and bf16 has too few digits for a pixel.
        linears = torch.float16 if dtype.itemsize == 2 else dtype
        self._model = empty_vae(read_config(path) or diffusers_config(config), linears)
        self._model.decoder.rope.to(device)

    @torch.no_grad()
    def encode(self, video: Iterable[Tensor], kernels: Kernels, strips: int, on_progress: OnProgress) -> Tensor:
        """Encodes each frame by itself, as a keyframe. H3 takes no other pictures."""
        frames = list(video)
        latents: list[Tensor] = []
        with (
            closing(_Reader(self._tensors, self._device)) as reader,
            loaded(self._model.encoder, reader, "encoder"),
            loaded(self._model.quant_conv, reader, "quant_conv"),
        ):
            for index, frame in enumerate(frames):
                on_progress(index, len(frames))
                is_repeated = index > 0 and torch.equal(frame, frames[index - 1])  # as in the previews' still clips
                latents.append(latents[-1] if is_repeated else self._sample(frame))
        return (torch.cat(latents, 1) - self._mean) / self._std

    @torch.no_grad()
    def decode(
        self, latents: Tensor, kernels: Kernels, strips: int, scratch: Path, on_progress: OnProgress
    ) -> Iterator[np.ndarray]:
        """Yields the 17n + 5 frames of 5n + 2 latent frames, where n is at least 1."""
        latents = latents.cpu().float() * self._std + self._mean
        windows = latents.unfold(1, WINDOW, _WINDOW_STEP).movedim(-1, 2).unbind(1)
        fading = None
        with closing(_Reader(self._tensors, self._device)) as reader, ExitStack() as stack:
            stack.enter_context(loaded(self._model.post_quant_conv, reader, "post_quant_conv"))
            stack.enter_context(loaded(self._model.decoder, reader, "decoder", skip=None if strips == 1 else _BLOCKS))
            for index, window in enumerate(windows):
                report = partial(on_progress, index, len(windows))
                frames = self._decode_window(window.to(self._device), reader, strips, report)
                yield from self._faded_in(frames[_KEPT], fading)
                fading = frames[_FADING].clone()
                del frames
        assert fading is not None
        yield from map(self._to_bytes, fading)

    def _sample(self, frame: Tensor) -> Tensor:
        """One frame's latents [channels, 1, height, width], before they are normalised."""
        pixels = ((frame.cpu() + 1) / 2 - torch.tensor(_PIXEL_MEAN)) / torch.tensor(_PIXEL_STD)
        posterior = self._model.encode(pixels.permute(2, 0, 1)[None, :, None].to(self._device)).latent_dist
        sample: Tensor = posterior.sample(torch.Generator().manual_seed(_KEYFRAME_SEED))
        return sample[0].half().float().cpu()  # rounded, as in training

    def _decode_window(self, window: Tensor, reader: WeightReader, strips: int, report: Callable[[], None]) -> Tensor:
        """The frames [28, 3, height, width] of 7 latent frames, in diffusers' tiles."""
        model = self._model
        tops, heights, vertical_overlaps = model._split_tiles(STRIDE * window.shape[2], TILE, TILE_OVERLAP)
        lefts, widths, horizontal_overlaps = model._split_tiles(STRIDE * window.shape[3], TILE, TILE_OVERLAP)
        tiles = [
            window.narrow(2, top // STRIDE, heights[0] // STRIDE).narrow(3, left // STRIDE, widths[0] // STRIDE)
            for top, left in product(tops, lefts)
        ]
        blocks = model.decoder.transformer_blocks
        decoded: list[Tensor] = []
        try:
            if strips > 1:
                model.decoder.transformer_blocks = _StreamedBlocks(blocks, reader, report)
            for batch in torch.stack(tiles).split(tiles_at_once(len(tiles), strips)):
                report()
                decoded += model.decoder(model.post_quant_conv(batch)).unbind()
        finally:
            model.decoder.transformer_blocks = blocks
        rows = [decoded[start : start + len(lefts)] for start in range(0, len(decoded), len(lefts))]
        frames: Tensor = model._stitch_tiles(rows, vertical_overlaps, horizontal_overlaps)
        return frames.transpose(0, 1)

    def _faded_in(self, frames: Tensor, fading: Tensor | None) -> Iterator[np.ndarray]:
        for index, frame in enumerate(frames):
            if fading is not None and index < len(fading):
                frame = fading[index].float().lerp(frame.float(), index / len(fading))
            yield self._to_bytes(frame)

    def _to_bytes(self, frame: Tensor) -> np.ndarray:
        pixels = frame.permute(1, 2, 0).float()
        if not pixels.isfinite().all():
            raise UserError(f'The VAE gave NaN. Try --quality exact; if that fails too, download "{self._path}" again.')
        pixels = pixels * pixels.new_tensor(_PIXEL_STD) + pixels.new_tensor(_PIXEL_MEAN)
        return pixels.clamp_(0, 1).mul_(255).round_().byte().contiguous().cpu().numpy()


class _Reader(WeightReader):
    """Also joins the halves of the feed-forward layer, in diffusers' order."""

    def read(self, name: str, dtype: torch.dtype) -> Tensor:
        if "ff.net.0.proj" not in name:
            return super().read(name, dtype)
        return torch.cat([self.read(name.replace("net.0.proj", half), dtype) for half in ("up", "gate")])


class _StreamedBlocks(nn.Module):
    """Stands in for the decoder's list of blocks. Each is on the device just once for a whole batch of tiles."""

    def __init__(self, blocks: Iterable[nn.Module], reader: WeightReader, report: Callable[[], None]) -> None:
        super().__init__()
        self._blocks = list(blocks)
        self._reader = reader
        self._report = report

    def __iter__(self) -> Iterator[nn.Module]:
        yield self

    def forward(self, tiles: Tensor, rope: tuple[Tensor, Tensor]) -> Tensor:
        cos, sin = rope  # the same for every tile
        for index, block in enumerate(self._blocks):
            self._report()
            with loaded(block, self._reader, f"{_BLOCKS}.{index}"):
                for tile in tiles.split(1):
                    tile.copy_(block(tile, (cos[:1], sin[:1])))
        return tiles


def empty_vae(config: Mapping[str, Any], linears: torch.dtype) -> Any:
    """The model on the meta device. All is fp32 but the decoder's large linears."""
    with torch.device("meta"):
        model: Any = AutoencoderKLMiniMaxH3.from_config(dict(config)).eval()
    decoder = model.decoder
    for module in (decoder.proj_out, *decoder.transformer_blocks.modules()):
        if isinstance(module, nn.Linear):
            module.to(linears)
    rotated = int(model.config.decoder_attention_head_dim * model.config.decoder_rope_dim_ratio)
    decoder.rope = type(decoder.rope)(rotated, model.config.decoder_rope_theta)  # its frequencies are not in the file
    return model


def diffusers_config(config: VideoVaeConfig) -> dict[str, Any]:
    """The config for a single file. What its shapes do not show is as published."""
    levels = len(config.widths)
    return {
        "latent_channels": config.channels,
        "block_out_channels": config.widths,
        "layers_per_block": config.level_layers,
        "spatial_downsample_factors": SPACE_FACTORS[:levels],
        "temporal_downsample_factors": TIME_FACTORS[:levels],
        "decoder_num_layers": config.layers,
        "decoder_num_attention_heads": config.dim // HEAD_WIDTH,
        "decoder_ffn_mult": config.ffn_dim // config.dim,
    }
