"""SageAttention 2.

It gets no causal calls: on sm86 its causal kernel reads scales out of bounds, as version 1's does.
Its log-sum-exp is too imprecise to use.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from shared.attention.backend import Attend, Attended, Backend, Options
from shared.attention.ranges import beyond_32_bits, normalised
from shared.errors import UserError


def on_default_stream(call: Callable[[], Tensor], device: torch.device) -> Tensor:
    """Runs `call` on the default CUDA stream, in order with the work on the current one.

    The package's CUDA kernels always launch on the default stream, so its other operations must run there too.
    """
    if device.type != "cuda":
        return call()
    current = torch.cuda.current_stream(device)
    default = torch.cuda.default_stream(device)
    if current == default:
        return call()
    default.wait_stream(current)
    with torch.cuda.stream(default):
        out = call()
    current.wait_stream(default)
    out.record_stream(current)
    return out


def load(device: torch.device) -> Backend:
    import sageattention

    if not hasattr(sageattention, "sageattn_qk_int8_pv_fp8_cuda"):
        raise UserError('the installed sageattention is version 1, which is mode "sage"')

    def prepare(k: Tensor, v: Tensor, options: Options) -> Attend:
        k = k.contiguous()
        v, restore = normalised(v)

        def attend(q: Tensor, offset: int) -> Attended:
            def call() -> Tensor:
                return sageattention.sageattn(q.contiguous(), k, v, tensor_layout="NHD", sm_scale=options.scale)

            return restore(on_default_stream(call, q.device)), None

        return attend

    return Backend("sage2", prepare, ("gqa",), widths=(64, 128), bits=8, graph_safe=False, objection=beyond_32_bits)
