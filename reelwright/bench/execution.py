"""The `Execution` that runs a path, and the reference that every path is compared with."""

from collections.abc import Callable

from reelwright.plan.backends import Backends
from shared.attention.router import Attention
from shared.execution import Execution
from shared.kernels.select import load_kernels

REFERENCE = Execution(chunk=1024)  # plain PyTorch and SDPA; small chunks, because its temporaries are in fp32


def execution_of(backends: Backends, chunk: int, on_fallback: Callable[[str], None]) -> Execution:
    kernels = load_kernels(backends.fused, backends.matmul_shape)
    attention = Attention(backends.attention, on_fallback, shape=backends.attention_shape)
    return Execution(kernels, attention, chunk=chunk)
