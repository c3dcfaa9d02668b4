"""The rotation that INT8 linears apply to their inputs and weights, in plain PyTorch.

One large channel would set the INT8 scale of its whole row, and leave few levels for the others. An orthogonal
rotation spreads it over a group of channels. Rotating both sides of a product leaves the product as it was.

The matrix is ComfyUI's ("ConvRot"), so files that it rotated run as they are stored.
"""

from functools import cache

import torch
from torch import Tensor

UNROTATED = 1  # the group size that changes nothing
GROUPS = 256, 64, 16, 4, UNROTATED


def group_for(width: int) -> int:
    """The largest group of channels that divides a linear's inputs."""
    return next(group for group in GROUPS if width % group == 0)


def rotate(x: Tensor, group: int) -> Tensor:
    """Rotates each run of `group` channels, a power of 4, in fp32. Rotating twice gives x back."""
    if group == UNROTATED:
        return x
    return (x.float().unflatten(-1, (-1, group)) @ _matrix(group, x.device)).flatten(-2)


@cache
def _matrix(group: int, device: torch.device) -> Tensor:
    """A regular Hadamard matrix: the Kronecker power of 4 x 4 ones with -1 on the anti-diagonal, normalised."""
    with torch.inference_mode(False), torch.device("cpu"):
        four = 0.5 - torch.eye(4).flip(0)
        matrix = four
        while len(matrix) < group:
            matrix = torch.kron(matrix, four)
        return matrix.to(device)
