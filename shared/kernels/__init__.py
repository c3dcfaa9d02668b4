"""Triton kernels. Each has a twin in plain PyTorch, which is its CPU path and the reference in its tests.

In a kernel, a `Capitalised` argument is a pointer and one in `CAPITALS` is a compile-time constant. An optional pointer
that is None removes its code when the kernel is compiled.
"""
