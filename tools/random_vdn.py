"""VDN's branch and LoRAs with random weights, under the published files' names for their tensors."""

from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from models.h3.config import TimePath, TransformerConfig
from models.h3.vdn_files import stored_shapes
from tools.random_model import random_tensor

RANK = 64


def write_branch(path: Path, config: TransformerConfig, device: str = "cpu") -> Path:
    """With decays of 0.5 to 0.99 a frame, so that distant frames still count."""
    tensors = {}
    for name, shape in stored_shapes(config).items():
        tensors[name] = random_tensor(name, shape, torch.bfloat16, device) - (3 if name.endswith("dt_bias") else 0)
    save_file(tensors, path)
    return path


def write_adapter(path: Path, name: str, config: TransformerConfig, time: TimePath | None = None) -> Path:
    """A LoRA of attention. With `time` it is like the turbo one, which also changes the other layers."""
    wide, dim = config.attention_dim, config.dim
    layers = {f"attn.orig.to_{x}": (wide, dim) for x in "qkv"} | {"attn.orig.to_out.0": (dim, wide)}
    if time:
        layers["ff.net.0.proj"] = 2 * config.ffn_dim, dim
        layers["ff.net.2"] = dim, config.ffn_dim
        layers["adaln_proj.linear"] = 18 * dim, time.width
    tensors: dict[str, Tensor] = {}
    for block in range(config.layers):
        for layer, (outputs, inputs) in layers.items():
            for factor, shape in (("A", (RANK, inputs)), ("B", (outputs, RANK))):
                key = f"transformer_blocks.{block}.{layer}.lora_{factor}.{name}.weight"
                tensors[key] = 0.5 * random_tensor(key, shape, torch.bfloat16)
    save_file(tensors, path)
    return path
