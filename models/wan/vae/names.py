"""A Wan VAE's tensors under their original names and under those of diffusers."""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from models.wan.vae.config import VaeConfig

T = TypeVar("T")
Layers = Iterator[tuple[str, str, tuple[int, ...]]]  # original name, diffusers' name, shape
CUBE = (3, 3, 3)


def to_diffusers(config: "VaeConfig", tensors: Mapping[str, T]) -> dict[str, T]:
    names = {original: ours for original, ours, _ in layers(config)}
    return {names.get(name, name): value for name, value in tensors.items()}


def layers(config: "VaeConfig") -> Layers:
    pixels, z = 3 * config.patch_size**2, config.z_dim
    down = [config.base_dim * factor for factor in (1, *config.dim_mult)]
    up = [(config.decoder_base_dim or config.base_dim) * f for f in (config.dim_mult[-1], *config.dim_mult[::-1])]
    yield from _conv("conv1", "quant_conv", 2 * z, 2 * z, 1, 1, 1)
    yield from _conv("conv2", "post_quant_conv", z, z, 1, 1, 1)
    yield from _ends("encoder", (down[0], pixels), down[-1], (2 * z, down[-1]))
    yield from _ends("decoder", (up[0], z), up[0], (pixels, up[-1]))
    yield from _levels(config, "encoder", "down", down)
    yield from _levels(config, "decoder", "up", up)


def _ends(half: str, first: tuple[int, int], middle: int, last: tuple[int, int]) -> Layers:
    yield from _conv(f"{half}.conv1", f"{half}.conv_in", *first, *CUBE)
    for index in range(2):
        yield from _residual(f"{half}.middle.{2 * index}", f"{half}.mid_block.resnets.{index}", middle, middle)
    original, ours = f"{half}.middle.1", f"{half}.mid_block.attentions.0"
    yield f"{original}.norm.gamma", f"{ours}.norm.gamma", (middle, 1, 1)
    yield from _conv(f"{original}.to_qkv", f"{ours}.to_qkv", 3 * middle, middle, 1, 1)
    yield from _conv(f"{original}.proj", f"{ours}.proj", middle, middle, 1, 1)
    yield f"{half}.head.0.gamma", f"{half}.norm_out.gamma", (last[1], 1, 1, 1)
    yield from _conv(f"{half}.head.2", f"{half}.conv_out", *last, *CUBE)


def _levels(config: "VaeConfig", half: str, way: str, widths: list[int]) -> Layers:
    """Wan 2.2 nests the layers of each level, where 2.1 numbers them all in one row."""
    rising, nested = way == "up", config.is_residual
    blocks, halving = config.num_res_blocks + rising, rising and not nested
    in_time = config.temperal_downsample[:: -1 if rising else 1]

    def names(level: int, index: int) -> tuple[str, str]:
        flat = level * (blocks + 1) + index
        part = f"resnets.{index}" if index < blocks else f"{way}sampler" if nested else "upsamplers.0"
        return (
            f"{half}.{way}samples." + (f"{level}.{way}samples.{index}" if nested else str(flat)),
            f"{half}.{way}_blocks." + (f"{level}.{part}" if nested or rising else str(flat)),
        )

    for level, (before, width) in enumerate(pairwise(widths)):
        entering = before // 2 if halving and level else before
        for index in range(blocks):
            yield from _residual(*names(level, index), width if index else entering, width)
        if level < len(widths) - 2:
            original, ours = names(level, blocks)
            yield from _conv(f"{original}.resample.1", f"{ours}.resample.1", width // (1 + halving), width, 3, 3)
            if any(in_time[level : level + 1]):
                yield from _conv(f"{original}.time_conv", f"{ours}.time_conv", width * (1 + rising), width, 3, 1, 1)


def _residual(original: str, ours: str, before: int, after: int) -> Layers:
    yield f"{original}.residual.0.gamma", f"{ours}.norm1.gamma", (before, 1, 1, 1)
    yield from _conv(f"{original}.residual.2", f"{ours}.conv1", after, before, *CUBE)
    yield f"{original}.residual.3.gamma", f"{ours}.norm2.gamma", (after, 1, 1, 1)
    yield from _conv(f"{original}.residual.6", f"{ours}.conv2", after, after, *CUBE)
    if before != after:
        yield from _conv(f"{original}.shortcut", f"{ours}.conv_shortcut", after, before, 1, 1, 1)


def _conv(original: str, ours: str, *weight: int) -> Layers:
    yield f"{original}.weight", f"{ours}.weight", weight
    yield f"{original}.bias", f"{ours}.bias", weight[:1]
