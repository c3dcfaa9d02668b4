"""Imports Triton only for those who use it."""

import torch
from torch import Tensor

from shared.kernels.plain import Kernels
from shared.kernels.unpack import twin


def unpack_with(kernels: Kernels, packed: Tensor, dtype: torch.dtype) -> Tensor:
    if type(kernels) is Kernels:
        return twin.unpack(packed, dtype)
    from shared.kernels.unpack import kernel

    return kernel.unpack(packed, dtype)
