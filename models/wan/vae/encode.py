"""The VAE's encoder: frames to latents."""

from collections.abc import Callable, Iterable, Iterator
from operator import itemgetter
from typing import Any

import torch
from einops import rearrange
from torch import Tensor
from torch.nn import functional as F

from models.wan.vae.layers import Causal, Sum, as_clip, as_frames, convolve
from models.wan.vae.model import Vae
from shared.kernels.plain import Kernels


@torch.no_grad()
def encode(vae: Vae, video: Iterable[Tensor], kernels: Kernels, strips: int, on_frame: Callable[[], None]) -> Tensor:
    """4n + 1 frames [height, width, 3] in -1 to 1, on any device, to the normalised posterior mean [C, n + 1, H, W].

    Only the convolutions before the attention run in strips, which overlap enough to leave no seams. `video` is read
    once for each.
    """
    encoder = vae.model.encoder
    stride = vae.config.stride
    with vae.on_device("encoder"):
        parts = []
        latent_rows = len(next(iter(video))) // stride
        for kept, computed in vae.config.strips(latent_rows, strips):
            strip = map(itemgetter(slice(computed.start * stride, computed.stop * stride)), video)
            frames = _encode_strip(vae, strip, kernels, on_frame)
            kept_rows = slice(kept.start - computed.start, kept.stop - computed.start)
            parts.append([x.frame()[kept_rows].cpu() for x in frames])

        layers = Causal(kernels)
        latents = []
        for rows in zip(*parts, strict=True):
            x = layers.of(torch.cat(rows).to(vae.device))
            for block in encoder.down_blocks[_last_level(vae) :]:
                (x,) = _down_block(layers, block, [x])
            x = layers.middle(encoder.mid_block, x)
            x = layers.norm_conv(encoder.norm_out, encoder.conv_out, x)
            mean = convolve(vae.model.quant_conv, x.frame())[..., : vae.config.z_dim]  # the rest is the variance
            latents.append(vae.normalise(mean))
            del mean
    return rearrange(torch.stack(latents), "f h w c -> c f h w").contiguous()


def _last_level(vae: Vae) -> int:
    """Where in `down_blocks` the lowest resolution begins, counted from the end."""
    return -1 if vae.config.is_residual else -vae.config.num_res_blocks


def _encode_strip(vae: Vae, video: Iterable[Tensor], kernels: Kernels, on_frame: Callable[[], None]) -> Iterable[Sum]:
    """Takes a strip's frames down to the lowest resolution, lazily and one at a time."""
    encoder = vae.model.encoder
    layers = Causal(kernels)
    patch = vae.config.patch_size

    def input_layer(pixels: Tensor) -> Sum:
        on_frame()
        pixels = pixels.to(vae.device, vae.dtype)
        patches = rearrange(pixels, "(h ph) (w pw) c -> h w (c pw ph)", ph=patch, pw=patch)
        return layers.conv(encoder.conv_in, patches)

    frames: Iterable[Sum] = map(input_layer, video)
    for block in encoder.down_blocks[: _last_level(vae)]:
        frames = _down_block(layers, block, frames)
    return frames


def _down_block(layers: Causal, block: Any, frames: Iterable[Sum]) -> Iterable[Sum]:
    """Applies one entry of `down_blocks`. In the 2.1 VAE that is a layer, and in 2.2 a whole level."""
    if hasattr(block, "avg_shortcut"):
        return _level_with_shortcut(layers, block, frames)
    if hasattr(block, "resample"):
        return _downsample(layers, block, frames)
    return map(lambda x: layers.residual(block, x), frames)  # noqa: C417 (a generator would keep each frame alive)


def _level_with_shortcut(layers: Causal, block: Any, frames: Iterable[Sum]) -> Iterator[Sum]:
    """A level of the 2.2 VAE: its layers, plus an average of the frames that went in."""
    inputs: list[Tensor] = []

    def remember(x: Sum) -> Sum:
        inputs.append(x.frame())
        return x

    frames = map(remember, frames)
    for resnet in block.resnets:
        frames = _down_block(layers, resnet, frames)
    if block.downsampler is not None:
        frames = _down_block(layers, block.downsampler, frames)
    for x in frames:
        joined = x.frame() + as_frames(block.avg_shortcut(as_clip(inputs)))[0]
        inputs.clear()
        yield layers.of(joined.contiguous())


def _downsample(layers: Causal, block: Any, frames: Iterable[Sum]) -> Iterator[Sum]:
    """Halves the height and width and, in a `downsample3d` layer, the frames after the first."""
    window: list[Tensor] = []
    for frame in frames:
        x = convolve(block.resample[1], F.pad(frame.frame(), (0, 0, 0, 1, 0, 1)), stride=2)
        window.append(x)
        if block.mode != "downsample3d":
            yield layers.of(window.pop())
        elif len(window) == 1:  # the first frame stands alone
            yield layers.of(x)
        elif len(window) == 3:
            yield layers.across(block.time_conv, window)
            window = [x]
