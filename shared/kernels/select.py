"""Imports Triton only for those who use it."""

from shared.kernels.plain import Kernels


def load_kernels(fused: bool) -> Kernels:
    if not fused:
        return Kernels()
    from shared.kernels.fused import FusedKernels

    return FusedKernels()
