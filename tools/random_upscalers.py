"""Upscaler files with random weights, for tests and benchmarks."""

from math import prod
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from shared.finishing.upscaler_layout import CompactLayout, RrdbLayout

TINY_RRDB = RrdbLayout(blocks=2, width=8, growth=4)
TINY_COMPACT = CompactLayout(convolutions=4, width=8)


def random_weights(layout: RrdbLayout | CompactLayout) -> dict[str, Tensor]:
    """Weights with which every layer matters, and most of the result lies within [0, 1]."""
    generator = torch.Generator().manual_seed(0)
    weights = {}
    for name, shape in layout.shapes().items():
        deviation = prod(shape[1:]) ** -0.5 if len(shape) == 4 else 0.1
        weights[name] = deviation * torch.randn(shape, generator=generator)
    if isinstance(layout, RrdbLayout):
        weights["conv_body.weight"] /= 1.2**layout.blocks  # each block grows its input by that much
        weights["conv_last.bias"] += 0.5
    return weights


def write_upscaler(file: Path, layout: RrdbLayout | CompactLayout) -> Path:
    save_file(random_weights(layout), file)
    return file
