"""A quick picture of latents without the decoder, by a linear map from their channels to RGB."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

# The map is fitted on still clips, each a grid of patches of one colour.
CLIPS = 8
PATCHES = 4  # along each side of a clip
PATCH_LATENTS = 3  # along each side of a patch
RIDGE = 1e-3


def fit_colours(encode: Callable[[Tensor], Tensor], stride: int, time_stride: int) -> Tensor:
    """The colour map [channels + 1, 3] of a VAE with these strides, fitted by ridge regression."""
    generator = torch.Generator().manual_seed(0)
    features = []
    targets = []
    for _ in range(CLIPS):
        tints, light = torch.rand(PATCHES, PATCHES, 4, generator=generator).split(3, -1)
        colours = 2 * (tints / tints.amax(-1, keepdim=True)) ** 2 * light**3 - 1  # a few vivid among many dark
        colours = _enlarged(colours, PATCH_LATENTS)
        clip = _enlarged(colours, stride).expand(1 + 2 * time_stride, -1, -1, -1)
        for latent in encode(clip).unbind(1)[1:]:  # the first frame is encoded differently from the rest
            features.append(_with_bias_channel(latent).flatten(0, 1))
            targets.append(colours.flatten(0, 1))
    x = torch.cat(features).double()
    y = torch.cat(targets).double()
    colour_map: Tensor = torch.linalg.solve(x.T @ x + RIDGE * len(x) * torch.eye(x.shape[1]), x.T @ y)
    return colour_map.float()


def picture(latents: Tensor, colour_map: Tensor) -> np.ndarray:
    """The middle frame of latents [C, F, H, W], as uint8 [H, W, 3]."""
    middle = latents[:, latents.shape[1] // 2].cpu()
    pixels = _with_bias_channel(middle) @ colour_map
    return pixels.add_(1).mul_(127.5).clamp_(0, 255).byte().numpy()


def _enlarged(pixels: Tensor, factor: int) -> Tensor:
    return pixels.repeat_interleave(factor, 0).repeat_interleave(factor, 1)


def _with_bias_channel(latent: Tensor) -> Tensor:
    """[C, H, W] to [H, W, C + 1], where the last channel is all ones."""
    return F.pad(latent.permute(1, 2, 0), (0, 1), value=1.0)
