"""Every block's modulation, which depends on the timestep alone.

Its weights are two fifths of a full checkpoint. So it is computed once for all steps, a layer at a time from the file.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from models.h3.config import MODALITIES, TransformerConfig
from models.h3.sequence import GROUP_MODALITIES
from shared.sampling.levels import Levels, noise_levels
from shared.weights.checkpoint import real_value
from shared.weights.linear import Dense, Weights, within

KEYFRAME_TIME = 0.999  # a keyframe keeps a trace of noise
AUDIO_SHIFT = 3.0  # the job's `shift` is the video's. Every published schedule keeps this one
_LONGEST_PERIOD = 10_000

Times = tuple[float, float, float, float]  # of each group of rows. 0 is noise, and 1 is clean
LayerWeights = Callable[[str], Weights]  # the tensors under a prefix, with their LoRAs


class Modulation(NamedTuple):
    """One step's modulation, on the CPU."""

    blocks: Tensor  # [layers, 6, groups, dim]: shift, scale and gate of attention, then of the feed-forward layer
    head: Tensor  # [2, groups, dim]: shift and scale


def audio_levels(video: Levels) -> Levels:
    """The audio's schedule, which has the video's sampler and steps."""
    return noise_levels(video.sampler, len(video.timesteps), AUDIO_SHIFT)


def times_at(video_sigma: float, audio_sigma: float) -> Times:
    """The time of each group. The text goes with the video."""
    return 1 - video_sigma, 1 - video_sigma, 1 - audio_sigma, max(1 - video_sigma, KEYFRAME_TIME)


def modulations_of(
    steps: list[Times], weights: LayerWeights, config: TransformerConfig, device: torch.device, dtype: torch.dtype
) -> list[Modulation]:
    """Each step's modulation, in `dtype`."""
    embedded = _embed(torch.tensor(steps, dtype=torch.float32, device=device), weights("time_"), dtype)
    groups = list(range(len(GROUP_MODALITIES)))
    blocks = torch.empty(len(steps), config.layers, 6, len(groups), config.dim, dtype=dtype)
    for layer, name in enumerate(config.block_names()):
        of_all_modalities = Dense(within(weights(f"{name}.adaln."), f"{name}.adaln"))(embedded)
        own = of_all_modalities.unflatten(-1, (MODALITIES, 6, -1))[:, groups, list(GROUP_MODALITIES)]
        blocks[:, layer] = own.transpose(1, 2)
    head = Dense(within(weights("head.adaln."), "head.adaln"))(embedded).unflatten(-1, (2, -1)).transpose(1, 2)
    return [Modulation(*pair) for pair in zip(blocks, head.cpu(), strict=True)]


def _embed(times: Tensor, weights: Weights, dtype: torch.dtype) -> Tensor:
    """What the modulation's linears take. A pruned file interpolates it from a table, and needs it in fp32."""
    if "time_table" in weights:
        table = real_value(weights, "time_table", times.device, torch.float32)
        place = times * (len(table) - 1)
        below = place.long().clamp(0, len(table) - 2)
        return torch.lerp(table[below], table[below + 1], (place - below)[..., None])
    first, second = (Dense(within(weights, name)) for name in ("time_in", "time_out"))
    half = first.shape[1] // 2
    angles = times[..., None] * _LONGEST_PERIOD ** -(torch.arange(half, device=times.device) / half)
    return F.silu(second(F.silu(first(torch.cat((angles.cos(), angles.sin()), -1))))).to(dtype)
