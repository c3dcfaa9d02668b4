"""The VAE's decoder: latents to frames, each yielded as soon as it exists."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from models.wan.vae.layers import Causal, Sum, as_clip, as_frames, convolve
from models.wan.vae.model import Vae
from shared.errors import UserError
from shared.kernels.plain import Kernels


def decode(
    vae: Vae, latents: Tensor, kernels: Kernels, strips: int, scratch: Path, on_frame: Callable[[], None]
) -> Iterator[np.ndarray]:
    """Normalised latents [C, F, H, W] to uint8 frames [height, width, 3].

    Strips overlap by the receptive field and attention runs on the whole frame, so there are no seams.
    All strips but the last wait in files under `scratch`, so memory does not grow with length.
    """
    *earlier, last = vae.config.strips(latents.shape[2], strips)
    with vae.on_device("decoder"), ExitStack() as files:
        strip_files = [files.enter_context(TemporaryFile(dir=scratch)) for _ in earlier]
        for strip, file in zip(earlier, strip_files, strict=True):
            for pixels in decode_strip(vae, latents, kernels, *strip):
                np.save(file, _to_bytes(pixels))
                on_frame()
            file.seek(0)
        for pixels in decode_strip(vae, latents, kernels, *last):
            on_frame()
            yield np.concatenate([*(np.load(file) for file in strip_files), _to_bytes(pixels)])


@torch.no_grad()
def decode_strip(vae: Vae, latents: Tensor, kernels: Kernels, kept: range, computed: range) -> Iterator[Tensor]:
    """Decodes the latent rows `computed`, and yields each frame's pixels of the rows `kept`, in about -1 to 1."""
    decoder = vae.model.decoder
    layers = Causal(kernels)
    patch = vae.config.patch_size
    top = (kept.start - computed.start) * vae.config.stride
    bottom = (kept.stop - computed.start) * vae.config.stride

    for index, latent in enumerate(rearrange(latents, "c f h w -> f h w c")):
        x = layers.conv(decoder.conv_in, convolve(vae.model.post_quant_conv, vae.denormalise(latent)))
        x = layers.middle(decoder.mid_block, x)
        for frame in _up_block(layers, decoder.up_blocks[0], x, index == 0):
            # The first block ran on the whole frame, and doubled its rows.
            strip = layers.of(frame.frame()[2 * computed.start : 2 * computed.stop])
            for pixels in _decode_from_level(layers, decoder, strip, 1, index == 0):
                whole = rearrange(pixels, "h w (c pw ph) -> (h ph) (w pw) c", ph=patch, pw=patch)
                yield whole[top:bottom]


def _decode_from_level(layers: Causal, decoder: Any, x: Sum, level: int, first: bool) -> Iterator[Tensor]:
    """Takes one frame through the remaining up blocks and the output layer. `first` marks a clip's first."""
    if level == len(decoder.up_blocks):
        yield layers.norm_conv(decoder.norm_out, decoder.conv_out, x).frame()
        return
    for frame in _up_block(layers, decoder.up_blocks[level], x, first):
        yield from _decode_from_level(layers, decoder, frame, level + 1, first)


def _up_block(layers: Causal, block: Any, x: Sum, first: bool) -> Iterator[Sum]:
    """One level's residual blocks and upsampling. It yields two frames if it also upsamples in time."""
    shortcut = getattr(block, "avg_shortcut", None)
    block_input = x
    upsampler = _upsampler_of(block)
    for resnet in block.resnets:
        x = layers.residual(resnet, x)
    if upsampler is None:
        yield x
        return
    frames: Sequence[Tensor] = [x.frame()]
    # The first frame stays single, and is hidden from the convolution that doubles the others.
    if upsampler.mode == "upsample3d" and not first:
        frames = layers.conv(upsampler.time_conv, frames[0]).frame().chunk(2, -1)
    for index, frame in enumerate(frames):
        out = layers.upsample(upsampler.resample[1], frame)
        if shortcut is not None:
            shortcuts = as_frames(shortcut(as_clip([block_input.frame()]), first_chunk=first))
            out.plus(shortcuts[index].contiguous())
            del shortcuts
        yield out


def _upsampler_of(block: Any) -> Any:
    """None in the last block. The 2.2 VAE holds it directly, and the 2.1 VAE in a list."""
    upsamplers = getattr(block, "upsamplers", None)
    return upsamplers[0] if upsamplers else getattr(block, "upsampler", None)


def _to_bytes(pixels: Tensor) -> np.ndarray:
    """Pixels in -1 to 1 as uint8, on the host."""
    if not pixels.isfinite().all():
        raise UserError("The VAE gave NaN pixels. Try --quality exact, which decodes in fp32, or download it again.")
    return pixels.float().add(1).mul_(127.5).round_().clamp_(0, 255).byte().cpu().numpy()
