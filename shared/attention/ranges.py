"""Brings K and V into the range in which third-party low-bit kernels are safe."""

from collections.abc import Callable

import torch
from torch import Tensor

_FLAT = 1e-30  # a channel with a smaller spread counts as constant


def centred(k: Tensor) -> Tensor:
    """A contiguous copy of K minus its mean over tokens. Softmax is invariant to that shift."""
    return torch.sub(k, k.mean(1, keepdim=True), out=k.new_empty(k.shape))


def normalised(v: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """V within ±1 in every channel, and the function that undoes this on the output.

    Large values would overflow fp16 sums. A channel of zeros would be divided by a scale of zero, so a flat channel
    goes in as ones and comes out as its mean.
    """
    low, high = v.aminmax(dim=1, keepdim=True)
    mean = v.mean(1, keepdim=True, dtype=torch.float32)
    spread = torch.maximum(high - mean, mean - low)
    flat = (low == high) | (spread < _FLAT)
    gain = spread.masked_fill(flat, 0)
    inverse_gain = spread.reciprocal().masked_fill(flat, 0)

    def restore(out: Tensor) -> Tensor:
        restored = out.new_empty(out.shape)
        by_key_head = mean.shape[2], -1  # groups the query heads that share a head of V
        offset, factor = mean[:, :, :, None], gain[:, :, :, None]
        torch.addcmul(offset, out.unflatten(2, by_key_head), factor, out=restored.unflatten(2, by_key_head))
        return restored

    scaled = torch.addcmul(flat.float() - mean * inverse_gain, v, inverse_gain, out=v.new_empty(v.shape))
    return scaled, restore


def beyond_32_bits(k: Tensor) -> str | None:
    """A `Backend.objection` for kernels that index with 32-bit integers."""
    return "2^31 elements or more" if k.numel() >= 2**31 else None
