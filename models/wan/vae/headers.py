"""Reads a Wan VAE's dimensions from its files. Only configs and headers are read."""

from dataclasses import fields
from math import isqrt
from pathlib import Path
from typing import Any

from models.wan.vae.config import WAN_2_2, VaeConfig
from models.wan.vae.names import layers, to_diffusers
from models.wan.vae.statistics import PUBLISHED
from shared.errors import UserError
from shared.weights.header import Shapes, differences, read_config, read_shapes


def read_vae_config(path: Path) -> VaeConfig:
    """The dimensions of a file or a Diffusers folder. Raises `UserError` unless it is a whole Wan VAE."""
    shapes = read_shapes(path)
    stated = read_config(path)
    config = _from_json(stated) if stated else _from_shapes(path, shapes)
    expected = {name: shape for _, name, shape in layers(config)}
    if mismatches := differences(to_diffusers(config, shapes), expected):
        raise UserError(f'"{path}" is not a whole Wan VAE. Tensors: {mismatches}. Download it again.')
    return config


def expected_vae_config(path: Path, latent_channels: int) -> VaeConfig:
    """The dimensions of the VAE at the path or, before its download, of the published one with that many channels."""
    if path.is_file():
        return read_vae_config(path)
    if stated := read_config(path):
        return _from_json(stated)
    return WAN_2_2 if latent_channels == WAN_2_2.z_dim else VaeConfig()


def _from_json(stated: dict[str, Any]) -> VaeConfig:
    """From the contents of a Diffusers folder's config.json."""
    values: dict[str, Any] = {}
    for field in fields(VaeConfig):
        value = stated.get(field.name)
        if value is not None:
            values[field.name] = tuple(value) if isinstance(value, list) else value
    return VaeConfig(**values)


def _from_shapes(path: Path, shapes: Shapes) -> VaeConfig:
    """From the first convolutions of the encoder and the decoder. The rest is taken to be as published."""
    encoder = shapes.get("encoder.conv1.weight") or shapes.get("encoder.conv_in.weight", ())
    decoder = shapes.get("decoder.conv1.weight") or shapes.get("decoder.conv_in.weight", ())
    if len(encoder) != 5 or len(decoder) != 5 or decoder[1] not in PUBLISHED:
        raise UserError(f'"{path}" is not a Wan VAE. Use the VAE that came with the transformer.')
    patch_size = isqrt(encoder[1] // 3)
    decoder_dim = decoder[0] // VaeConfig.dim_mult[-1]
    return VaeConfig(
        base_dim=encoder[0],
        decoder_base_dim=None if decoder_dim == encoder[0] else decoder_dim,
        z_dim=decoder[1],
        is_residual=patch_size > 1,
        patch_size=patch_size,
    )
