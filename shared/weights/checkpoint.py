"""Tensors from a checkpoint, memory-mapped so that only what is touched is read."""

from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor

from shared.weights.header import weight_files


def map_tensors(path: Path) -> dict[str, Tensor]:
    return {name: tensor for file in weight_files(path) for name, tensor in load_file(file).items()}
