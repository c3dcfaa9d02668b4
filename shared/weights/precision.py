"""The dtypes that a precision's name stands for."""

from dataclasses import dataclass

import torch

DTYPES = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp8": torch.float8_e4m3fn,
    "int8": torch.int8,
}


@dataclass(frozen=True)
class Precision:
    """The dtypes in which a block runs."""

    linears: torch.dtype  # of the weights and inputs of a block's linears
    compute: torch.dtype  # of their outputs, and of attention

    @property
    def quantised(self) -> bool:
        return self.linears.itemsize == 1
