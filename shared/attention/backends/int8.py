"""Our own 8-bit kernel on NVIDIA cards from Ampere on, and its PyTorch reference implementation on the CPU."""

from functools import partial
from types import ModuleType

import torch
from torch import Tensor

from shared.attention.backend import HALVES, Attend, Attended, Backend, Feature, Fusing, Options
from shared.attention.card import capability_of
from shared.errors import UserError
from shared.kernels.int8_attention import twin
from shared.kernels.int8_attention.scheme import HOPPER, Variant, variant_for
from shared.kernels.plain import Rows
from shared.kernels.target import AMPERE, AttentionShape


def prepare(kernels: ModuleType, variant: Variant, k: Tensor, v: Tensor, options: Options) -> Attend:
    """Quantises K and V. Without a mask, the result also offers the fused form: see `Fusing`."""
    keys = kernels.prepare(k, v, variant, options.k_lens, options.seen)
    mask = options.mask

    def attend(q: Tensor, offset: int) -> Attended:
        full = None if mask is None else mask.expand(len(q), q.shape[2], q.shape[1], -1)
        attended: Attended = kernels.attend(q, keys, options.scale, full, options.lse)
        return attended

    def raw(q: Tensor, gain: Tensor, rope: Tensor, dtype: torch.dtype) -> Rows:
        rows: Rows = kernels.attend_raw(q, keys, options.scale, gain, rope, dtype)
        return rows

    return Fusing(attend, raw) if mask is None else attend


def kernels_for(device: torch.device, shape: AttentionShape | None = None) -> tuple[ModuleType, Variant]:
    """The module that implements the kernels on this device, and the variant of them that it runs."""
    if device.type == "cpu":
        return twin, HOPPER
    capability = capability_of(device)
    if capability and capability >= AMPERE:
        from shared.kernels.int8_attention import launch

        return launch, variant_for(capability, shape)
    raise UserError("this device is not an NVIDIA card from Ampere on")


def load(device: torch.device, shape: AttentionShape | None = None) -> Backend:
    bound = partial(prepare, *kernels_for(device, shape))
    features: tuple[Feature, ...] = "mask", "seen", "k_lens", "gqa", "lse"
    return Backend("int8", bound, features, dtypes=(*HALVES, torch.float32), widths=range(1, 129), bits=8)
