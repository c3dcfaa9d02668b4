"""The dimensions and tensors of H3's two VAEs, under the names of diffusers. Needs no torch."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from models.h3.config import STRIDE
from shared.errors import UserError
from shared.memo import remembered
from shared.weights.header import Shapes, differences, read_config, read_shapes
from shared.weights.parts import Cut, Piece

STATISTICS = "latents_mean", "latents_std"  # in a folder's config, or tensors of a single file
TIME_STRIDE = 4  # frames that the decoder makes of a latent frame
HEAD_WIDTH = 64  # of the video decoder. Shapes do not show it
REGISTERS = 4  # learned tokens that join those of each tile
SPACE_FACTORS = 2, 2, 2, 2, 1, 1  # by which each level of the video encoder shrinks its input
TIME_FACTORS = 1, 2, 2, 1, 1, 1
UPSAMPLING_KERNELS = 9, 9, 4, 4, 4, 4, 4  # of the audio decoder's levels

_RENAMED = {  # from the original names of the video VAE, which ComfyUI keeps
    r"^encoder\.down\.(\d+)\.block\.": r"encoder.down_blocks.\1.resnets.",
    r"^encoder\.down\.(\d+)\.downsample\.": r"encoder.down_blocks.\1.downsamplers.0.",
    r"\.nin_shortcut\.": ".conv_shortcut.",
    r"^decoder\.x_embedder\.": "decoder.proj_in.",
    r"\.to_out\.(?=[a-z])": ".to_out.0.",
    r"\.ff\.w2\.": ".ff.net.2.",
}
_UNUSED = {"decoder.mask_token", "pixel_mean", "pixel_std", *STATISTICS}


def video_pieces(name: str) -> list[Piece]:
    """The tensors that a stored one holds.

    The original layout interleaves Q, K and V head by head. It has the gate first, where diffusers has it second, so
    that layer's halves are named apart, as `ff.gate` and `ff.up`.
    """
    if name in _UNUSED:
        return []
    for pattern, replacement in _RENAMED.items():
        name = re.sub(pattern, replacement, name)
    for fused, parts, run in (
        ("attn.to_qkv", ("attn.to_q", "attn.to_k", "attn.to_v"), HEAD_WIDTH),
        ("ff.w1", ("ff.gate", "ff.up"), None),
        ("ff.net.0.proj", ("ff.up", "ff.gate"), None),
    ):
        if fused in name:
            return [Piece(name.replace(fused, part), Cut(index, len(parts), run)) for index, part in enumerate(parts)]
    return [Piece(name)]


def is_video_vae(names: Iterable[str]) -> bool:
    return {"decoder.register_tokens", "decoder.transformer_blocks.0.scale1", "quant_conv.weight"} <= set(names)


def is_audio_vae(names: Iterable[str]) -> bool:
    return {"dec_in_proj.weight", "logs_proj.weight", "decoder.activation_post.act.alpha"} <= set(names)


@dataclass(frozen=True)
class VideoVaeConfig:
    """A causal CNN encodes, and a transformer decodes. The defaults are those of the published VAE."""

    channels: int = 24  # of the latents
    widths: tuple[int, ...] = (128, 256, 256, 512, 512, 1024)  # of the encoder's levels
    level_layers: int = 2
    dim: int = 2048  # of the decoder
    ffn_dim: int = 8192
    layers: int = 36

    def encoder_shapes(self) -> Shapes:
        cube = 3, 3, 3
        moments = 2 * self.channels
        layers: Shapes = {"encoder.conv_in": (self.widths[0], 3, *cube)}
        inputs = self.widths[0]
        for level, (width, factor) in enumerate(zip(self.widths, SPACE_FACTORS, strict=False)):
            for index in range(self.level_layers):
                resnet = f"encoder.down_blocks.{level}.resnets.{index}"
                layers |= {f"{resnet}.norm1": (inputs,), f"{resnet}.conv1": (width, inputs, *cube)}
                layers |= {f"{resnet}.norm2": (width,), f"{resnet}.conv2": (width, width, *cube)}
                if inputs != width:
                    layers[f"{resnet}.conv_shortcut"] = width, inputs, 1, 1, 1
                inputs = width
            if factor > 1:
                layers[f"encoder.down_blocks.{level}.downsamplers.0.conv"] = width, width, *cube
        layers |= {"encoder.norm_out": (inputs,), "encoder.conv_out": (moments, inputs, *cube)}
        return _with_biases(layers | {"quant_conv": (moments, moments, 1, 1, 1)})

    def block_shapes(self) -> Shapes:
        """The tensors of one of the decoder's blocks, by their names within it."""
        linears: Shapes = {f"attn.to_{name}": (self.dim, self.dim) for name in ("q", "k", "v", "out.0")}
        linears |= {f"ff.{name}": (self.ffn_dim, self.dim) for name in ("gate", "up")}
        linears["ff.net.2"] = self.dim, self.ffn_dim
        return _with_biases(linears) | dict.fromkeys(("norm1.weight", "scale1", "norm2.weight", "scale2"), (self.dim,))

    def shapes(self) -> Shapes:
        around_the_blocks: Shapes = {
            "post_quant_conv": (self.channels, self.channels, 1, 1, 1),
            "decoder.proj_in": (self.dim, self.channels),
            "decoder.norm_out": (self.dim,),
            "decoder.proj_out": (3 * TIME_STRIDE * STRIDE**2, self.dim),
        }
        shapes = self.encoder_shapes() | _with_biases(around_the_blocks)
        shapes["decoder.register_tokens"] = 1, REGISTERS, self.dim
        block = self.block_shapes()
        for layer in range(self.layers):
            shapes |= {f"decoder.transformer_blocks.{layer}.{name}": shape for name, shape in block.items()}
        return shapes


@dataclass(frozen=True)
class AudioVaeConfig:
    """The audio VAE's decoder, a BigVGAN. Its encoder is never used. The defaults are those of the published VAE."""

    channels: int = 32  # of the latents
    latent_dim: int = 2048
    dim: int = 1024  # which each level halves
    kernels: tuple[int, ...] = (3, 7, 11)  # of a level's residual blocks
    dilations: tuple[int, ...] = (1, 3, 5)  # of a residual block's layers

    def shapes(self) -> Shapes:
        shapes = _with_biases(
            {"dec_in_proj": (self.latent_dim, self.channels, 1), "decoder.conv_pre": (self.dim, self.latent_dim, 7)}
        )
        width = self.dim
        for level, upsampling in enumerate(UPSAMPLING_KERNELS):
            width //= 2
            shapes[f"decoder.ups.{level}.0.weight"] = 2 * width, width, upsampling  # transposed
            shapes[f"decoder.ups.{level}.0.bias"] = (width,)
            for index, kernel in enumerate(self.kernels, start=level * len(self.kernels)):
                block = f"decoder.resblocks.{index}"
                for conv in range(2 * len(self.dilations)):
                    shapes |= _with_biases({f"{block}.convs{1 + conv % 2}.{conv // 2}": (width, width, kernel)})
                    shapes |= _snake(f"{block}.activations.{conv}", width)
        return shapes | _snake("decoder.activation_post", width) | {"decoder.conv_post.weight": (1, width, 7)}


@remembered
def read_video_config(path: Path) -> VideoVaeConfig:
    """Reads the dimensions from headers alone. Raises `UserError` unless the path holds a whole video VAE."""
    stored = read_shapes(path)
    if not is_video_vae(stored):
        raise UserError(f'"{path}" is not the video VAE of MiniMax H3. Use the one that came with the transformer.')
    found = {piece.name: piece.shape(shape) for name, shape in stored.items() for piece in video_pieces(name)}
    levels = range(_count(found, "encoder.down_blocks."))
    config = VideoVaeConfig(
        channels=_axis(found, "post_quant_conv.weight"),
        widths=tuple(_axis(found, f"encoder.down_blocks.{level}.resnets.0.conv1.weight") for level in levels) or (0,),
        level_layers=_count(found, "encoder.down_blocks.0.resnets."),
        dim=_axis(found, "decoder.proj_in.weight"),
        ffn_dim=_axis(found, "decoder.transformer_blocks.0.ff.up.weight"),
        layers=_count(found, "decoder.transformer_blocks."),
    )
    _check(path, "video", differences(found, config.shapes()), stored, config.channels)
    return config


@remembered
def read_audio_config(path: Path) -> AudioVaeConfig:
    """As `read_video_config`, for the audio VAE."""
    stored = read_shapes(path)
    if not is_audio_vae(stored):
        raise UserError(f'"{path}" is not the audio VAE of MiniMax H3. Use the one that came with the transformer.')
    # diffusers stores a weight as its direction (`weight_v`) and its length (`weight_g`). Filters are computed.
    found = {
        name.removesuffix("_v"): shape
        for name, shape in stored.items()
        if name.startswith(("dec_in_proj.", "decoder.")) and not name.endswith((".weight_g", ".filter"))
        if not name.endswith(".weight_v") or name.removesuffix("v") + "g" in stored
    }
    blocks = range(_count(found, "decoder.resblocks.") // len(UPSAMPLING_KERNELS))
    config = AudioVaeConfig(
        channels=_axis(found, "dec_in_proj.weight", 1),
        latent_dim=_axis(found, "dec_in_proj.weight"),
        dim=_axis(found, "decoder.conv_pre.weight"),
        kernels=tuple(_axis(found, f"decoder.resblocks.{block}.convs1.0.weight", 2) for block in blocks),
        dilations=AudioVaeConfig.dilations[: _count(found, "decoder.resblocks.0.convs1.")],
    )
    _check(path, "audio", differences(found, config.shapes()), stored, config.channels)
    return config


def _check(path: Path, kind: str, mismatches: str, stored: Shapes, channels: int) -> None:
    if mismatches:
        raise UserError(f'"{path}" is not a whole {kind} VAE of MiniMax H3. Tensors: {mismatches}. Download it again.')
    stated = read_config(path)
    for name in STATISTICS:
        values = stated.get(name)
        if stored.get(name) != (channels,) and not (isinstance(values, list) and len(values) == channels):
            raise UserError(
                f'"{path}" lacks "{name}", without which its latents cannot be scaled. Use the {kind} VAE\'s whole '
                "folder in the Diffusers layout, with its config.json, or Comfy-Org's file."
            )


def _with_biases(weights: Shapes) -> Shapes:
    """Each layer's weight and bias, from the shape of its weight."""
    biases = {f"{name}.bias": shape[:1] for name, shape in weights.items()}
    return {f"{name}.weight": shape for name, shape in weights.items()} | biases


def _snake(name: str, width: int) -> Shapes:
    return {f"{name}.act.alpha": (width,), f"{name}.act.beta": (width,)}


def _count(shapes: Shapes, prefix: str) -> int:
    """How many numbered modules lie under the prefix."""
    return len({name.removeprefix(prefix).partition(".")[0] for name in shapes if name.startswith(prefix)})


def _axis(shapes: Shapes, name: str, index: int = 0) -> int:
    """0 if there is no such axis, which the check of all shapes then reports."""
    shape = shapes.get(name, ())
    return shape[index] if index < len(shape) else 0
