"""The packed sequence: the rows of the text, the keyframes, the audio and the video, one after another."""

from dataclasses import dataclass
from math import prod, sqrt
from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor

from models.h3.config import AUDIO, MODALITIES, PATCH, ROPE_FREQUENCIES, TEXT, VIDEO, TransformerConfig
from models.h3.lengths import AUDIO_RATE, FPS, SPEAKERS, first_frames
from shared.attention.sparse.sparsity import Grid

# The rows of a group share their modulation. Each modality is a group, and the keyframes are one more.
KEYFRAME = MODALITIES
GROUP_MODALITIES = VIDEO, TEXT, AUDIO, VIDEO
_ROPE_BASE = 10_000
_FRAME_SIDE = 32  # the positions that a side of a square frame spans


class Prompt(NamedTuple):
    """The text encoder's rows. Those of a keyframe's picture count as video."""

    rows: Tensor  # [tokens, width]
    is_picture: Tensor  # boolean [tokens]

    def packed(self) -> Tensor:
        """Both as one tensor, which the application can cache as it does any prompt's embeddings."""
        return torch.cat((self.rows, self.is_picture[:, None].to(self.rows)), 1)

    @classmethod
    def unpacked(cls, packed: Tensor) -> "Prompt":
        return cls(packed[:, :-1], packed[:, -1] != 0)


class Latents(NamedTuple):
    """A clip's two streams, or their velocities."""

    video: Tensor  # [channels, frames, height, width]
    audio: Tensor  # [speakers, length, channels]


@dataclass(frozen=True)
class Layout:
    """How many rows each part of the sequence has."""

    text: int
    keyframes: tuple[int, ...]  # for each, the frame of the clip that it shows
    audio_length: int  # of each speaker
    grid: Grid

    @property
    def frame_rows(self) -> int:
        return self.grid[1] * self.grid[2]

    @property
    def keyframe_rows(self) -> slice:
        return slice(self.text, self.text + len(self.keyframes) * self.frame_rows)

    @property
    def audio_rows(self) -> slice:
        return slice(self.keyframe_rows.stop, self.keyframe_rows.stop + SPEAKERS * self.audio_length)

    @property
    def video_rows(self) -> slice:
        return slice(self.audio_rows.stop, self.audio_rows.stop + prod(self.grid))

    def __len__(self) -> int:
        return self.video_rows.stop

    def groups(self, is_picture: Tensor) -> Tensor:
        """Each row's group."""
        groups = torch.full((len(self),), VIDEO)
        groups[: self.text] = torch.where(is_picture, VIDEO, TEXT)
        groups[self.keyframe_rows] = KEYFRAME
        groups[self.audio_rows] = AUDIO
        return groups

    def positions(self) -> Tensor:
        """Each row's time, row and column, in fp64. The clip's time starts where the text ends."""
        frames, height, width = self.grid
        rows, columns = (
            _FRAME_SIDE * (0.5 + (_count(side) - side / 2) / sqrt(height * width)) for side in (height, width)
        )

        def of_frames(numbers: list[int]) -> Tensor:
            times = self.text + torch.tensor(numbers, dtype=torch.float64) * AUDIO_RATE / FPS
            return torch.cartesian_prod(times, rows, columns)

        zero = _count(1)
        text = torch.cartesian_prod(_count(self.text), zero, zero)
        audio_times = self.text + _count(self.audio_length)
        left, right = (torch.cartesian_prod(audio_times, zero, edge) for edge in (columns[:1], columns[-1:]))
        return torch.cat((text, of_frames(list(self.keyframes)), left, right, of_frames(first_frames(frames))))

    def rope(self) -> Tensor:
        """The rotary table [rows, pairs, (cos, sin)]. The angles are fp32, as in training."""
        frequencies = 1 / _ROPE_BASE ** (torch.arange(ROPE_FREQUENCIES, dtype=torch.float32) / ROPE_FREQUENCIES)
        angles = (self.positions().float()[..., None] * frequencies).flatten(1)
        return torch.stack((angles.cos(), angles.sin()), -1)


def patchify(latents: Tensor) -> Tensor:
    """Video latents as rows."""
    return rearrange(latents, "c f (h y) (w x) -> (f h w) (c y x)", y=PATCH, x=PATCH)


def unpatchify(rows: Tensor, grid: Grid) -> Tensor:
    return rearrange(rows, "(f h w) (c y x) -> c f (h y) (w x)", h=grid[1], w=grid[2], y=PATCH, x=PATCH)


def _count(length: int) -> Tensor:
    return torch.arange(length, dtype=torch.float64)


def draw_noise(config: TransformerConfig, layout: Layout, generator: torch.Generator) -> Latents:
    """A clip's noise, on the CPU. The video's is drawn first, and then the audio's."""
    frames, rows, columns = layout.grid
    shapes = (
        (config.video_channels, frames, PATCH * rows, PATCH * columns),
        (SPEAKERS, layout.audio_length, config.audio_channels),
    )
    return Latents(*(torch.randn(shape, generator=generator, device="cpu") for shape in shapes))
