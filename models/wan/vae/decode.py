"""Latents to frames, each frame given as soon as it exists."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np
import torch
from torch import Tensor

from models.wan.vae.layers import Causal, Sum, as_clip, as_frames, convolve
from models.wan.vae.model import Vae
from shared.errors import UserError
from shared.kernels.plain import Kernels


def decode(
    vae: Vae, latents: Tensor, kernels: Kernels, strips: int, scratch: Path, on_frame: Callable[[], None]
) -> Iterator[np.ndarray]:
    """Normalised latents [C, F, H, W] to uint8 frames [height, width, 3].

    Strips overlap by all that a pixel can see and attention runs on the whole frame, so there are no seams.
    All strips but the last wait in files under `scratch`, so memory does not grow with length.
    """
    *early, last = vae.config.strips(latents.shape[2], strips)
    with vae.on_device("decoder"), ExitStack() as files:
        spools = [files.enter_context(TemporaryFile(dir=scratch)) for _ in early]
        for strip, spool in zip(early, spools, strict=True):
            for pixels in decode_strip(vae, latents, kernels, *strip):
                np.save(spool, _to_bytes(pixels))
                on_frame()
            spool.seek(0)
        for pixels in decode_strip(vae, latents, kernels, *last):
            on_frame()
            yield np.concatenate([*(np.load(spool) for spool in spools), _to_bytes(pixels)])


@torch.no_grad()
def decode_strip(vae: Vae, latents: Tensor, kernels: Kernels, kept: range, computed: range) -> Iterator[Tensor]:
    """The pixels, in about -1 to 1, of the latent rows `kept`."""
    decoder, layers, stride = vae.model.decoder, Causal(kernels), vae.config.stride

    for index, latent in enumerate(latents.permute(1, 2, 3, 0)):
        x = layers.conv(decoder.conv_in, convolve(vae.model.post_quant_conv, vae.denormalise(latent)))
        x = layers.middle(decoder.mid_block, x)
        for frame in _up_block(layers, decoder.up_blocks[0], x, index == 0):
            strip = layers.of(frame.frame()[2 * computed.start : 2 * computed.stop])
            for pixels in _rise(layers, decoder, strip, 1, index == 0):
                whole = _unpatch(pixels, vae.config.patch_size)
                yield whole[(kept.start - computed.start) * stride : (kept.stop - computed.start) * stride]


def _rise(layers: Causal, decoder: Any, x: Sum, level: int, first: bool) -> Iterator[Tensor]:
    if level == len(decoder.up_blocks):
        yield layers.norm_conv(decoder.norm_out, decoder.conv_out, x).frame()
        return
    for frame in _up_block(layers, decoder.up_blocks[level], x, first):
        yield from _rise(layers, decoder, frame, level + 1, first)


def _up_block(layers: Causal, block: Any, x: Sum, first: bool) -> Iterator[Sum]:
    shortcut, entering = getattr(block, "avg_shortcut", None), x
    upsampler = getattr(block, "upsampler", None) or (getattr(block, "upsamplers", None) or [None])[0]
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
        out = layers.double(upsampler.resample[1], frame)
        if shortcut is not None:
            out.plus(as_frames(shortcut(as_clip([entering.frame()]), first_chunk=first))[index].contiguous())
        yield out


def _unpatch(pixels: Tensor, patch: int) -> Tensor:
    height, width, _ = pixels.shape
    return pixels.view(height, width, 3, patch, patch).permute(0, 4, 1, 3, 2).reshape(height * patch, width * patch, 3)


def _to_bytes(pixels: Tensor) -> np.ndarray:
    if not pixels.isfinite().all():
        raise UserError("The VAE gave NaN pixels. Try --quality exact, which decodes in fp32, or download it again.")
    return pixels.float().add(1).mul_(127.5).round_().clamp_(0, 255).byte().cpu().numpy()
