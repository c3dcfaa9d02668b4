"""SageAttention 3: 4-bit attention on Blackwell."""

import torch
from torch import Tensor

from shared.attention.backend import Attend, Attended, Backend, Options
from shared.attention.ranges import beyond_32_bits, centred, normalised

_QUERIES_AT_ONCE = 4096  # it keeps an fp32 row of logits for every 128 queries: gigabytes for a whole video
_GROUP = 32  # keys that the kernel reorders among themselves
_MOST_LOST_KEYS = 8  # in a partial group
_MOST_LOST_SHARE = 0.01  # of all keys


def _objection(k: Tensor) -> str | None:
    """Refuses short sequences that end in a partial group of keys.

    The kernel reorders each group but masks by position, so in a partial group padding replaces a few real keys.
    """
    if k.shape[1] % _GROUP and _MOST_LOST_SHARE * k.shape[1] < _MOST_LOST_KEYS:
        return f"a short sequence whose length is not a multiple of {_GROUP}"
    return beyond_32_bits(k)


def load(device: torch.device) -> Backend:
    from sageattn3 import sageattn3_blackwell

    def prepare(k: Tensor, v: Tensor, options: Options) -> Attend:
        v, restore = normalised(v)
        k = centred(k).transpose(1, 2)  # the kernel centres K in place, so it must get a copy
        v = v.transpose(1, 2)
        factor = options.scale * k.shape[3] ** 0.5  # the kernel's scale is fixed, so ours goes into Q

        def attend(q: Tensor, offset: int) -> Attended:
            chunks = q.transpose(1, 2).split(_QUERIES_AT_ONCE, 2)
            outs = [sageattn3_blackwell(chunk * factor, k, v).transpose(1, 2) for chunk in chunks]
            return restore(torch.cat(outs, 1)), None

        return attend

    return Backend("sage3", prepare, widths=(64, 128), bits=4, objection=_objection)
