"""The mean and deviation of a VAE's latents. The transformer works on latents that are normalised with them."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from models.h3.vae_config import STATISTICS
from shared.weights.header import read_config


def read_statistics(path: Path, tensors: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    """Both for each channel, from the VAE's own tensors or else from its folder's config."""
    stated = read_config(path)
    mean, std = (tensors[name].clone() if name in tensors else torch.tensor(stated[name]) for name in STATISTICS)
    return mean.float(), std.float()
