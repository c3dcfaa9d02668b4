"""xformers' dispatcher, which picks among its own exact kernels."""

import torch
from torch import Tensor

from shared.attention.backend import HALVES, Attend, Attended, Backend, Feature, Options
from shared.attention.masks import additive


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
    return Backend("xformers", prepare, features, (*HALVES, torch.float32), range(8, 257, 8))
