"""PyTorch's own attention: exact, and present on every device."""

import torch
from torch import Tensor
from torch.nn import functional as F

from shared.attention.backend import Attend, Backend, Options


def prepare(k: Tensor, v: Tensor, options: Options) -> Attend:
    k, v = k.transpose(1, 2), v.transpose(1, 2)

    def attend(q: Tensor, offset: int) -> tuple[Tensor, None]:
        return F.scaled_dot_product_attention(q.transpose(1, 2), k, v, scale=options.scale).transpose(1, 2), None

    return attend


def load(device: torch.device) -> Backend:
    return Backend("sdpa", prepare)
