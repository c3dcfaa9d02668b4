"""A Wan VAE's dimensions, under the names that diffusers gives them."""

from dataclasses import dataclass, fields
from itertools import pairwise
from math import isqrt
from pathlib import Path

from models.wan.vae.names import layers, to_diffusers
from models.wan.vae.statistics import PUBLISHED
from shared.errors import UserError
from shared.weights.header import Shapes, differences, read_config, read_shapes


@dataclass(frozen=True)
class VaeConfig:
    base_dim: int = 96
    decoder_base_dim: int | None = None
    z_dim: int = 16
    dim_mult: tuple[int, ...] = (1, 2, 4, 4)
    num_res_blocks: int = 2
    temperal_downsample: tuple[bool, ...] = (False, True, True)
    is_residual: bool = False
    patch_size: int = 1

    @classmethod
    def find(cls, path: Path, latent_channels: int) -> "VaeConfig":
        """From the file or Diffusers folder if it is there, else the published VAE with that many latent channels."""
        if path.is_file():
            return cls.from_path(path)
        if not (stated := read_config(path)):
            return WAN_2_2 if latent_channels == WAN_2_2.z_dim else cls()
        values = {field.name: stated[field.name] for field in fields(cls) if stated.get(field.name) is not None}
        return cls(**{name: tuple(value) if isinstance(value, list) else value for name, value in values.items()})  # type: ignore[arg-type]

    @classmethod
    def from_path(cls, path: Path) -> "VaeConfig":
        """Reads headers only, and refuses a file or folder that is not a whole Wan VAE."""
        shapes = read_shapes(path)
        config = cls.find(path, 0) if read_config(path) else cls._from_shapes(path, shapes)
        renamed = to_diffusers(config, shapes)
        if faults := differences(renamed, {ours: shape for _, ours, shape in layers(config)}):
            raise UserError(f'"{path}" is not a whole Wan VAE. Tensors: {faults}. Download it again.')
        return config

    @classmethod
    def _from_shapes(cls, path: Path, shapes: Shapes) -> "VaeConfig":
        encoder, decoder = (
            shapes.get(f"{half}.conv1.weight") or shapes.get(f"{half}.conv_in.weight", ())
            for half in ("encoder", "decoder")
        )
        if len(encoder) != 5 or len(decoder) != 5 or decoder[1] not in PUBLISHED:
            raise UserError(f'"{path}" is not a Wan VAE. Use the VAE that came with the transformer.')
        patch, width = isqrt(encoder[1] // 3), decoder[0] // cls.dim_mult[-1]
        return cls(
            encoder[0], None if width == encoder[0] else width, decoder[1], is_residual=patch > 1, patch_size=patch
        )

    @property
    def stride(self) -> int:
        return int(self.patch_size * 2 ** (len(self.dim_mult) - 1))

    @property
    def time_stride(self) -> int:
        return int(2 ** sum(self.temperal_downsample))

    @property
    def halo(self) -> int:
        """Latent rows beyond a strip that can reach it through the convolutions run in strips."""
        return 2 * self.num_res_blocks + 3

    def latent_shape(self, frames: int, height: int, width: int) -> tuple[int, int, int, int]:
        return self.z_dim, (frames - 1) // self.time_stride + 1, height // self.stride, width // self.stride

    def strips(self, rows: int, count: int) -> list[tuple[range, range]]:
        """The latent rows that each strip gives, and those that it must compute to give them exactly."""
        edges = [rows * index // count for index in range(count + 1)]
        kept = [range(start, stop) for start, stop in pairwise(edges) if stop > start]
        return [(own, range(max(own.start - self.halo, 0), min(own.stop + self.halo, rows))) for own in kept]


WAN_2_2 = VaeConfig(base_dim=160, decoder_base_dim=256, z_dim=48, is_residual=True, patch_size=2)
