"""ComfyUI's prebuilt INT8 kernel, which also serves Turing and AMD cards."""

import torch
from torch import Tensor

from shared.attention.backend import HALVES, Attend, Attended, Backend, Options
from shared.attention.ranges import beyond_32_bits, normalised
from shared.errors import UserError


def load(device: torch.device) -> Backend:
    from comfy_kitchen.sage_attention import int8_attention, is_available

    if not is_available(device):
        raise UserError("comfy-kitchen has no kernel for this device")

    def prepare(k: Tensor, v: Tensor, options: Options) -> Attend:
        v, restore = normalised(v)
        k, v = k.contiguous().transpose(1, 2), v.transpose(1, 2)

        def attend(q: Tensor, offset: int) -> Attended:
            out = int8_attention(q.contiguous().transpose(1, 2), k, v, scale=options.scale, attn_mask=options.mask)
            return restore(out.transpose(1, 2)), None

        return attend

    dtypes = *HALVES, torch.float32
    return Backend("kitchen", prepare, ("mask", "gqa"), dtypes, range(1, 257), bits=8, objection=beyond_32_bits)
