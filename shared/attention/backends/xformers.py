"""xformers' dispatcher, which picks among its own exact kernels."""

import torch
from torch import Tensor

from shared.attention.backend import HALVES, Attend, Attended, Backend, Feature, Options
from shared.attention.card import own_capability
from shared.attention.masks import additive
from shared.kernels.target import AMPERE

_NEWEST_FOR_CUTLASS = 9, 0  # a compute capability; only the CUTLASS kernel takes masks, biases and fp32


def load(device: torch.device) -> Backend:
    from xformers.ops import LowerTriangularMask, memory_efficient_attention

    def prepare(k: Tensor, v: Tensor, options: Options) -> Attend:
        bias, _ = additive(options, k.dtype)

        def attend(q: Tensor, offset: int) -> Attended:
            term = LowerTriangularMask() if options.causal else None
            if bias is not None:
                term = bias.expand(len(q), q.shape[2], q.shape[1], -1)  # it does not broadcast
            return memory_efficient_attention(q, k, v, attn_bias=term, p=options.dropout, scale=options.scale), None

        return attend

    features: tuple[Feature, ...] = "mask", "bias", "causal", "dropout"
    dtypes: tuple[torch.dtype, ...] = (*HALVES, torch.float32)
    capability = own_capability(device)
    if capability and capability > _NEWEST_FOR_CUTLASS:  # only its flash kernel is left
        features = "causal", "dropout"
        dtypes = HALVES
    elif capability and capability < AMPERE:
        dtypes = torch.float16, torch.float32
    return Backend("xformers", prepare, features, dtypes, range(8, 257, 8))
