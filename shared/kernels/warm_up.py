"""Starts the GPU libraries that a job will need. Each takes a good part of a second at its first call."""

import torch
from torch.nn import functional as F

from shared.kernels.plain import Encoding, Kernels


def warm_up(device: torch.device, kernels: Kernels) -> None:
    """Makes one small call each to Triton, cuDNN and cuBLAS, on an NVIDIA card."""
    with torch.cuda.device(device):
        matrix = torch.ones(256, 256, dtype=torch.float16, device=device)
        kernels.quantise(matrix, Encoding(torch.int8))
        picture = matrix.view(1, 16, 64, 64).contiguous(memory_format=torch.channels_last)
        F.conv2d(picture, picture.new_ones(16, 16, 3, 3))
        F.linear(matrix, matrix, matrix[0])
