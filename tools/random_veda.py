"""A Veda predictor with random weights, in the published file's format. Its scores do not change the work done."""

import json
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file

from models.h3.veda_files import FORMAT, SCALE
from shared.attention.sparse.sparsity import Grid
from shared.kernels.plain import FP8

GRIDS = (37, 24, 42), (102, 24, 42), (37, 42, 24)
TILES = "4x4x8", "8x4x4", "2x8x8"


def write_predictor(path: Path, layers: int, heads: int, grids: Sequence[Grid] = GRIDS, device: str = "cpu") -> Path:
    """Each layer's heads alternate between two of `TILES`, which differ from layer to layer and from plan to plan."""
    tensors = {}
    for name in (f"layers.{layer}.proj_{side}" for layer in range(layers) for side in "qk"):
        tensors[name] = (64 * torch.randn(heads, 384, 128, device=device)).clamp(-448, 448).to(FP8).cpu()
        tensors[name + SCALE] = (0.5 + torch.rand(heads)) / 2048
    plans = {}
    for number, grid in enumerate(grids):
        name = f"{grid[2]}x{grid[1]}_t{grid[0]}"
        choices = [[(number + layer + head % 2) % len(TILES) for head in range(heads)] for layer in range(layers)]
        plans[name] = {"geometry": name, "grid": grid, "shapes": TILES, "head_shape": choices}
    sizes = {"num_layers": str(layers), "num_heads": str(heads), "head_dim": "128"}
    stated = {"format": FORMAT, "dtype": "float8_e4m3fn", "keep_ratio": "0.1", "plans": json.dumps(plans)}
    save_file(tensors, path, sizes | stated)
    return path
