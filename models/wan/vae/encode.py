"""Frames to latents."""

from collections.abc import Callable, Iterable, Iterator
from operator import itemgetter
from typing import Any

import torch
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
    encoder, stride = vae.model.encoder, vae.config.stride
    with vae.on_device("encoder"):
        parts = []
        for kept, computed in vae.config.strips(len(next(iter(video))) // stride, strips):
            strip = map(itemgetter(slice(computed.start * stride, computed.stop * stride)), video)
            frames = _descend(vae, strip, kernels, on_frame)
            parts.append([x.frame()[kept.start - computed.start : kept.stop - computed.start].cpu() for x in frames])
        layers, latents = Causal(kernels), []
        for rows in zip(*parts, strict=True):
            x = layers.of(torch.cat(rows).to(vae.device))
            for block in encoder.down_blocks[_last_level(vae) :]:
                (x,) = _down_block(layers, block, [x])
            x = layers.norm_conv(encoder.norm_out, encoder.conv_out, layers.middle(encoder.mid_block, x))
            latents.append(vae.normalise(convolve(vae.model.quant_conv, x.frame())[..., : vae.config.z_dim]))
    return torch.stack(latents).permute(3, 0, 1, 2).contiguous()


def _last_level(vae: Vae) -> int:
    return -1 if vae.config.is_residual else -vae.config.num_res_blocks


def _descend(vae: Vae, video: Iterable[Tensor], kernels: Kernels, on_frame: Callable[[], None]) -> Iterable[Sum]:
    encoder, layers, patch = vae.model.encoder, Causal(kernels), vae.config.patch_size

    def enter(pixels: Tensor) -> Sum:
        on_frame()
        height, width = pixels.shape[0] // patch, pixels.shape[1] // patch
        patches = pixels.to(vae.device, vae.dtype).reshape(height, patch, width, patch, 3).permute(0, 2, 4, 3, 1)
        return layers.conv(encoder.conv_in, patches.reshape(height, width, -1))

    frames: Iterable[Sum] = map(enter, video)
    for block in encoder.down_blocks[: _last_level(vae)]:
        frames = _down_block(layers, block, frames)
    return frames


def _down_block(layers: Causal, block: Any, frames: Iterable[Sum]) -> Iterable[Sum]:
    """The 2.1 encoder lists its layers flat; 2.2 groups each level and adds a shortcut around it."""
    if hasattr(block, "avg_shortcut"):
        return _level_with_shortcut(layers, block, frames)
    if hasattr(block, "resample"):
        return _downsample(layers, block, frames)
    return map(lambda x: layers.residual(block, x), frames)  # noqa: C417 (a generator would keep each frame alive)


def _level_with_shortcut(layers: Causal, block: Any, frames: Iterable[Sum]) -> Iterator[Sum]:
    entered: list[Tensor] = []

    def remember(x: Sum) -> Sum:
        entered.append(x.frame())
        return x

    frames = map(remember, frames)
    for layer in [*block.resnets, *filter(None, [block.downsampler])]:
        frames = _down_block(layers, layer, frames)
    for x in frames:
        joined = x.frame() + as_frames(block.avg_shortcut(as_clip(entered)))[0]
        entered.clear()
        yield layers.of(joined.contiguous())


def _downsample(layers: Causal, block: Any, frames: Iterable[Sum]) -> Iterator[Sum]:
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
