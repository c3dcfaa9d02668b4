"""SageAttention 1. Its causal kernel reads scales past the end of their buffer, so it gets no causal calls."""

import torch
from torch import Tensor

from shared.attention.backend import HALVES, Attend, Attended, Backend, Options
from shared.attention.ranges import beyond_32_bits, centred, normalised
from shared.errors import UserError

_TILE = 64
_MOST_PADDING = 0.01  # as a share of the keys


def _objection(k: Tensor) -> str | None:
    """Refuses lengths that need much padding, because the kernel lets its padding keys into the softmax.

    With K centred, those keys get no more weight than their share of all keys, so a little padding is harmless.
    """
    padding = -k.shape[1] % _TILE
    if padding > _MOST_PADDING * k.shape[1]:
        return f"a short sequence whose length is not a multiple of {_TILE}"
    return beyond_32_bits(k)


def load(device: torch.device) -> Backend:
    import sageattention

    if hasattr(sageattention, "sageattn_qk_int8_pv_fp8_cuda"):
        raise UserError('the installed sageattention is version 2, which is mode "sage2"')

    def prepare(k: Tensor, v: Tensor, options: Options) -> Attend:
        k = centred(k)
        v, restore = normalised(v)

        def attend(q: Tensor, offset: int) -> Attended:
            out = sageattention.sageattn(  # smooth_k would change K in place
                q.contiguous(), k, v, tensor_layout="NHD", sm_scale=options.scale, smooth_k=False
            )
            return restore(out), None

        return attend

    return Backend("sage", prepare, ("gqa",), (*HALVES, torch.float32), (64, 128), bits=8, objection=_objection)
