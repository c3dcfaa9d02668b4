"""RIFE files with random weights, for tests and benchmarks."""

from math import prod
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from shared.finishing.rife_layout import RIFE_4_26, RifeLayout


def random_weights(layout: RifeLayout = RIFE_4_26) -> dict[str, Tensor]:
    """Weights of a size that gives flows of several pixels, so that every part of the network shows in its result."""
    generator = torch.Generator().manual_seed(0)
    weights = {}
    for name, shape in layout.shapes().items():
        spread = prod(shape[1:]) ** -0.5 if name.endswith(".weight") else 0.5 if name.endswith(".beta") else 0.1
        weights[name] = spread * torch.randn(shape, generator=generator)
    return weights


def write_rife(file: Path, layout: RifeLayout = RIFE_4_26) -> Path:
    save_file(random_weights(layout), file)
    return file
