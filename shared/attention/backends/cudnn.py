"""cuDNN's exact kernel, which comes with torch. SDPA picks it by default only on Hopper and B200.

Torch for Windows has no flash kernel, so `sdpa` is much slower there, and this mode is the alternative.
"""

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_cudnn_attention

from shared.attention.backend import Attend, Attended, Backend, Options
from shared.attention.ranges import beyond_32_bits
from shared.errors import UserError


def prepare(k: Tensor, v: Tensor, options: Options) -> Attend:
    k, v = k.transpose(1, 2), v.transpose(1, 2)

    def attend(q: Tensor, offset: int) -> Attended:
        # Call the operator directly, because `sdpa_kernel` would switch the kernel for every thread of the process.
        out, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(
            q.transpose(1, 2), k, v, None, False, is_causal=options.causal, scale=options.scale
        )
        return out.transpose(1, 2), None

    return attend


def _objection(k: Tensor) -> str | None:
    return "a single key" if k.shape[1] == 1 else beyond_32_bits(k)


def load(device: torch.device) -> Backend:
    x = torch.empty(1, 1, 128, 128, dtype=torch.float16, device=device)  # a typical input
    if not can_use_cudnn_attention(SDPAParams(x, x, x, None, 0.0, False, False)):
        raise UserError("this torch has no cuDNN attention for the device")
    return Backend("cudnn", prepare, ("causal",), widths=range(8, 129, 8), objection=_objection)
