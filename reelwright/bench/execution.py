"""From a path's choices to the objects that run it, and the reference that every path is held against."""

from collections.abc import Callable

from models.wan.state import Execution
from reelwright.choices import Choices
from shared.attention.router import Attention
from shared.kernels.select import load_kernels

REFERENCE = Execution(chunk=1024)  # plain PyTorch and SDPA; small chunks, because its temporaries are in fp32


def execution_of(choices: Choices, chunk: int, on_fallback: Callable[[str], None]) -> Execution:
    kernels = load_kernels(choices.fused, choices.matmul_shape)
    attention = Attention(choices.attention, on_fallback, shape=choices.attention_shape)
    return Execution(kernels, attention, chunk=chunk)
