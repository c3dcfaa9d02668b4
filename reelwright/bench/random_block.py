"""A Wan block with random weights, and a random input for it. Both are the same at every call."""

from math import prod

import torch
from torch import Tensor

from models.wan.block import Block, build_block
from models.wan.config import TransformerConfig
from models.wan.rope import rope_table
from models.wan.state import Pass
from shared.weights.conversion import convert_block

PROMPT_ROWS = 128  # about as long as Wan's own negative prompt
# With logits of deviation 1, attention over a video's tokens averages to nearly zero, and a fault in it would not show.
LOGIT_DEVIATION = 3.0
GATES = [2, 5]  # the rows of the modulation that scale self-attention and the feed-forward layer


def random_block(config: TransformerConfig, linears: torch.dtype, compute: torch.dtype, device: torch.device) -> Block:
    torch.manual_seed(0)
    shapes = config.block_shapes("blocks.0")
    weights = {name: _random_weight(name, shape, compute, device) for name, shape in shapes.items()}
    weights["self_attn.norm_q.weight"] *= LOGIT_DEVIATION
    weights["modulation"][:, GATES] += 1
    return build_block(convert_block(weights, linears, compute, device), config.heads)


def random_input(
    config: TransformerConfig, grid: tuple[int, int, int], compute: torch.dtype, device: torch.device
) -> Pass:
    torch.manual_seed(1)
    return Pass(
        x=torch.randn(prod(grid), config.dim, device=device),
        time=torch.zeros(6, 1, config.dim, device=device),
        groups=None,
        rope=rope_table(grid, config.dim // config.heads, device),
        text=torch.randn(1, PROMPT_ROWS, config.dim, device=device, dtype=compute),
        image=None,
        control=None,
        control_gate=None,
    )


def _random_weight(name: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Scaled so that activations stay near 1."""
    values = torch.randn(shape, device=device, dtype=dtype)
    if len(shape) == 2:
        return values.mul_(shape[1] ** -0.5)
    is_gain = name.endswith("weight")
    return 0.1 * values + (1 if is_gain else 0)
