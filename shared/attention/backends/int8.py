"""Our own 8-bit kernel on NVIDIA cards from Ampere on, and its PyTorch twin on the CPU."""

from functools import partial
from types import ModuleType

import torch
from torch import Tensor

from shared.attention.backend import Attend, Backend, Options
from shared.errors import UserError
from shared.kernels.int8_attention import twin
from shared.kernels.int8_attention.scheme import HOPPER, Variant, variant_for


def prepare(kernels: ModuleType, variant: Variant, k: Tensor, v: Tensor, options: Options) -> Attend:
    keys = kernels.prepare(k, v, variant, options.k_lens)
    return lambda q, offset: kernels.attend(q, keys, options.scale, None, options.return_lse)


def load(device: torch.device) -> Backend:
    if device.type == "cpu":
        return Backend("int8", partial(prepare, twin, HOPPER), max_width=128)
    if device.type != "cuda" or torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        raise UserError('Attention "int8" needs an NVIDIA card from Ampere (RTX 30) on. Choose "sdpa".')
    from shared.kernels.int8_attention import launch

    return Backend("int8", partial(prepare, launch, variant_for(torch.cuda.get_device_capability(device))), 128)
