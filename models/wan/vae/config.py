"""A Wan VAE's dimensions, under the names that diffusers gives them."""

from dataclasses import dataclass
from itertools import pairwise


@dataclass(frozen=True)
class VaeConfig:
    """The dimensions of a Wan VAE. The defaults are those of Wan 2.1. `headers.py` reads them from files."""

    base_dim: int = 96
    decoder_base_dim: int | None = None  # None: the same as base_dim
    z_dim: int = 16  # latent channels
    dim_mult: tuple[int, ...] = (1, 2, 4, 4)
    num_res_blocks: int = 2
    temperal_downsample: tuple[bool, ...] = (False, True, True)  # by level; diffusers spells it so
    is_residual: bool = False  # the layout of Wan 2.2
    patch_size: int = 1

    @property
    def stride(self) -> int:
        """Pixels per latent, along height and width."""
        return int(self.patch_size * 2 ** (len(self.dim_mult) - 1))

    @property
    def time_stride(self) -> int:
        """Frames per latent frame. The first frame has a latent frame to itself."""
        return int(2 ** sum(self.temperal_downsample))

    @property
    def halo(self) -> int:
        """How many latent rows beyond a strip affect its result, when the VAE runs in strips to save memory."""
        return 2 * self.num_res_blocks + 3

    def latent_shape(self, frames: int, height: int, width: int) -> tuple[int, int, int, int]:
        """The channels, frames, rows and columns of a video's latents."""
        return self.z_dim, (frames - 1) // self.time_stride + 1, height // self.stride, width // self.stride

    def strips(self, rows: int, count: int) -> list[tuple[range, range]]:
        """Splits the latent rows into strips. For each: its own rows, and those with their halo."""
        edges = [rows * index // count for index in range(count + 1)]
        kept = [range(start, stop) for start, stop in pairwise(edges) if stop > start]
        return [(own, range(max(own.start - self.halo, 0), min(own.stop + self.halo, rows))) for own in kept]


WAN_2_2 = VaeConfig(base_dim=160, decoder_base_dim=256, z_dim=48, is_residual=True, patch_size=2)
