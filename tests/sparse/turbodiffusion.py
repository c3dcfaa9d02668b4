"""Checkpoints as TurboDiffusion lays them out."""

import torch

from tools.random_model import random_tensor


def stored_shapes(config):
    """Its patch embedding is a linear layer, and `proj_l` lies within two more modules."""
    shapes = {}
    for name, shape in config.shapes().items():
        if name == "patch_embedding.weight":
            shape = shape[0], 4 * shape[1]
        elif ".proj_l." in name:
            name, shape = name.replace("proj_l", "attn_op.local_attn.proj_l"), shape[:2]
        shapes[name] = shape
    return shapes


def random_state(config):
    """`proj_l` is not zero, as it is before training."""
    return {name: random_tensor(name, shape, torch.bfloat16) for name, shape in stored_shapes(config).items()}
