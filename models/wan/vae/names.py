"""Lists a Wan VAE's tensors, under their original names and under those of diffusers, which this project uses."""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import TypeVar

from models.wan.vae.config import VaeConfig

T = TypeVar("T")
Layers = Iterator[tuple[str, str, tuple[int, ...]]]  # original name, diffusers' name, shape
CUBE = (3, 3, 3)  # a kernel's size in time, height and width


def to_diffusers(config: VaeConfig, tensors: Mapping[str, T]) -> dict[str, T]:
    """A checkpoint's entries under the names of diffusers."""
    names = {original: ours for original, ours, _ in layers(config)}
    return {names.get(name, name): value for name, value in tensors.items()}


def layers(config: VaeConfig) -> Layers:
    """Every tensor of a VAE of these dimensions."""
    pixels = 3 * config.patch_size**2
    z = config.z_dim
    # The number of channels before each level, and after the last.
    down = [config.base_dim * factor for factor in (1, *config.dim_mult)]
    decoder_dim = config.decoder_base_dim or config.base_dim
    up = [decoder_dim * factor for factor in (config.dim_mult[-1], *config.dim_mult[::-1])]
    yield from _conv("conv1", "quant_conv", 2 * z, 2 * z, 1, 1, 1)
    yield from _conv("conv2", "post_quant_conv", z, z, 1, 1, 1)
    yield from _ends("encoder", (down[0], pixels), down[-1], (2 * z, down[-1]))
    yield from _ends("decoder", (up[0], z), up[0], (pixels, up[-1]))
    yield from _levels(config, "encoder", "down", down)
    yield from _levels(config, "decoder", "up", up)


def _ends(half: str, first: tuple[int, int], middle: int, last: tuple[int, int]) -> Layers:
    """The first convolution, the middle block and the output layer. `first` and `last` are (out, in) channels."""
    yield from _conv(f"{half}.conv1", f"{half}.conv_in", *first, *CUBE)
    for index in range(2):
        yield from _residual(f"{half}.middle.{2 * index}", f"{half}.mid_block.resnets.{index}", middle, middle)
    original, ours = f"{half}.middle.1", f"{half}.mid_block.attentions.0"
    yield f"{original}.norm.gamma", f"{ours}.norm.gamma", (middle, 1, 1)
    yield from _conv(f"{original}.to_qkv", f"{ours}.to_qkv", 3 * middle, middle, 1, 1)
    yield from _conv(f"{original}.proj", f"{ours}.proj", middle, middle, 1, 1)
    yield f"{half}.head.0.gamma", f"{half}.norm_out.gamma", (last[1], 1, 1, 1)
    yield from _conv(f"{half}.head.2", f"{half}.conv_out", *last, *CUBE)


def _levels(config: VaeConfig, half: str, way: str, widths: list[int]) -> Layers:
    """The levels of the encoder (`way` is "down") or the decoder ("up"): residual blocks, then a change of size."""
    is_decoder = way == "up"
    # Wan 2.2 nests the layers of each level, whereas Wan 2.1 numbers them all in one sequence.
    is_nested = config.is_residual
    blocks = config.num_res_blocks + 1 if is_decoder else config.num_res_blocks
    halves_channels = is_decoder and not is_nested  # Wan 2.1's upsampling halves the channels
    resamples_time = config.temperal_downsample[::-1] if is_decoder else config.temperal_downsample

    def names(level: int, index: int) -> tuple[str, str]:
        """The original and the diffusers name of a level's residual block or, after the last, of its resampler."""
        flat = level * (blocks + 1) + index
        resampler = f"{way}sampler" if is_nested else "upsamplers.0"
        part = f"resnets.{index}" if index < blocks else resampler
        original = f"{level}.{way}samples.{index}" if is_nested else flat
        ours = f"{level}.{part}" if is_nested or is_decoder else flat
        return f"{half}.{way}samples.{original}", f"{half}.{way}_blocks.{ours}"

    for level, (previous_width, width) in enumerate(pairwise(widths)):
        input_width = previous_width // 2 if halves_channels and level > 0 else previous_width
        for index in range(blocks):
            yield from _residual(*names(level, index), input_width if index == 0 else width, width)
        if level < len(widths) - 2:  # the last level keeps its size
            original, ours = names(level, blocks)
            output_width = width // 2 if halves_channels else width
            yield from _conv(f"{original}.resample.1", f"{ours}.resample.1", output_width, width, 3, 3)
            if level < len(resamples_time) and resamples_time[level]:
                time_width = 2 * width if is_decoder else width
                yield from _conv(f"{original}.time_conv", f"{ours}.time_conv", time_width, width, 3, 1, 1)


def _residual(original: str, ours: str, before: int, after: int) -> Layers:
    """A residual block from `before` channels to `after`."""
    yield f"{original}.residual.0.gamma", f"{ours}.norm1.gamma", (before, 1, 1, 1)
    yield from _conv(f"{original}.residual.2", f"{ours}.conv1", after, before, *CUBE)
    yield f"{original}.residual.3.gamma", f"{ours}.norm2.gamma", (after, 1, 1, 1)
    yield from _conv(f"{original}.residual.6", f"{ours}.conv2", after, after, *CUBE)
    if before != after:
        yield from _conv(f"{original}.shortcut", f"{ours}.conv_shortcut", after, before, 1, 1, 1)


def _conv(original: str, ours: str, *weight: int) -> Layers:
    """A convolution's weight of this shape, and its bias."""
    yield f"{original}.weight", f"{ours}.weight", weight
    yield f"{original}.bias", f"{ours}.bias", weight[:1]
