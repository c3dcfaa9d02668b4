"""Chooses between the Triton kernels and their twins. Triton is imported only if it is chosen."""

from shared.kernels.plain import Kernels
from shared.kernels.target import MatmulShape


def load_kernels(fused: bool, matmul_shape: MatmulShape | None = None) -> Kernels:
    """The fused or the plain kernels.

    `matmul_shape` is one of the card's `matmul_shapes`, or None for the default.
    """
    if not fused:
        return Kernels()
    from shared.kernels.fused import FusedKernels

    return FusedKernels(matmul_shape)
