"""Attention with INT8 QK and FP8 or FP16 PV. `launch` drives the Triton kernels; `twin` is the same in PyTorch."""
