"""A whole attention mode. It declares no features, so calls with masks, windows and the like go to sdpa."""

import torch
from torch import Tensor

from reelwright.attention import Attend, Attended, Backend, Options

QUERIES_AT_ONCE = 256


def prepare(k: Tensor, v: Tensor, options: Options) -> Attend:
    keys, values = k.permute(0, 2, 3, 1).float() * options.scale, v.transpose(1, 2).float()

    def attend(q: Tensor, offset: int) -> Attended:
        chunks = q.transpose(1, 2).split(QUERIES_AT_ONCE, 2)
        out = torch.cat([(chunk.float() @ keys).softmax(-1) @ values for chunk in chunks], 2)
        return out.transpose(1, 2).to(q.dtype), None

    return attend


def load(device: torch.device) -> Backend:
    return Backend("textbook", prepare, dtypes=(torch.float16, torch.bfloat16, torch.float32))
