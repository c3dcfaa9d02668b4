"""A picture of latents without the decoder: a linear map from their channels to RGB."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from models.wan.vae.config import VaeConfig

PATCHES, CLIPS = 4, 8  # flat patches along a side of each clip that the map is fitted on
PATCH_LATENTS = 3
RIDGE = 1e-3


def fit_colours(encode: Callable[[Tensor], Tensor], vae: VaeConfig) -> Tensor:
    """[channels + 1, 3], by least squares on what the VAE makes of still patches of random colours."""
    generator, rows, targets = torch.Generator().manual_seed(0), [], []
    for _ in range(CLIPS):
        tints, light = torch.rand(PATCHES, PATCHES, 4, generator=generator).split(3, -1)
        colours = 2 * (tints / tints.amax(-1, keepdim=True)) ** 2 * light**3 - 1  # a few vivid among many dark
        colours = colours.repeat_interleave(PATCH_LATENTS, 0).repeat_interleave(PATCH_LATENTS, 1)
        frame = colours.repeat_interleave(vae.stride, 0).repeat_interleave(vae.stride, 1)
        latents = encode(frame.expand(1 + 2 * vae.time_stride, -1, -1, -1))
        for latent in latents.unbind(1)[1:]:  # the first is encoded unlike the rest
            rows.append(_with_ones(latent).flatten(0, 1))
            targets.append(colours.flatten(0, 1))
    x, y = torch.cat(rows).double(), torch.cat(targets).double()
    colour_map: Tensor = torch.linalg.solve(x.T @ x + RIDGE * len(x) * torch.eye(x.shape[1]), x.T @ y)
    return colour_map.float()


def picture(latents: Tensor, colour_map: Tensor) -> np.ndarray:
    """The middle frame of [C, F, H, W] as uint8 [H, W, 3]."""
    pixels = _with_ones(latents[:, latents.shape[1] // 2].cpu()) @ colour_map
    return pixels.add_(1).mul_(127.5).clamp_(0, 255).byte().numpy()


def _with_ones(latent: Tensor) -> Tensor:
    return F.pad(latent.permute(1, 2, 0), (0, 1), value=1.0)
