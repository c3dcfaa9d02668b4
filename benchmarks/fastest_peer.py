"""The fastest diffusers baseline that we know of on Hopper. It needs torchao and SageAttention 2.2.

Its blocks have FP8 linears with row scales and SageAttention, and are compiled.
On Hopper the tag v2.2.0 of SageAttention computes nothing, so build its main branch.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor


def is_installed() -> bool:
    return all(map(find_spec, ("torchao", "sageattention")))


@torch.library.custom_op("reelwright_benchmarks::sage", mutates_args=())
def _sage(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """SageAttention as a custom operator, so that it causes no graph break in `torch.compile`."""
    out: Tensor = import_module("sageattention").sageattn(q, k, v, tensor_layout="NHD")
    return out.contiguous()


@_sage.register_fake
def _(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return q.new_empty(q.shape)


def _attend(q: Tensor, k: Tensor, v: Tensor, **options: object) -> Tensor:
    out: Tensor = _sage(q, k, v)
    return out


@contextmanager
def sped_up(transformer: Any) -> Iterator[None]:
    """Quantises and compiles a diffusers transformer, and patches in SageAttention. The weights stay FP8 afterwards."""
    from diffusers.models.transformers import transformer_wan
    from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_

    # torchao's own settings for the compiler would autotune for three more minutes.
    quantize_(
        transformer.blocks, Float8DynamicActivationFloat8WeightConfig(granularity=PerRow(), set_inductor_config=False)
    )
    for block in transformer.blocks:
        block.compile(dynamic=False)
    with patch.object(transformer_wan, "dispatch_attention_fn", _attend):
        yield
