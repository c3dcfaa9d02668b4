"""A block's stored tensors, converted to the form in which they run."""

import torch
from torch import Tensor

from shared.kernels.plain import LARGEST, Encoding, quantise
from shared.kernels.rotation import UNROTATED, group_for
from shared.kernels.unpack.types import BY_BYTES
from shared.weights.checkpoint import is_packed, is_scale, real_value, scale_name
from shared.weights.linear import Weights


def encoding_of(weights: Weights, name: str, linears: torch.dtype) -> Encoding:
    """How a matrix runs. INT8 is rotated, unless the file holds plain INT8: converting would round it twice."""
    stored = weights[name]
    if linears != torch.int8 or stored.dtype == torch.int8:
        return Encoding(linears)
    inputs = stored.shape[1] * (BY_BYTES[stored.shape[2]].values if is_packed(stored) else 1)
    return Encoding(linears, group_for(inputs))


def convert_block(
    weights: Weights, linears: torch.dtype, compute: torch.dtype, device: torch.device
) -> dict[str, Tensor]:
    """One block as it runs: matrices in `linears` unless packed, their biases in `compute`, the rest in fp32."""
    converted = {}
    for name, stored in weights.items():
        if is_scale(name):
            continue
        if not _is_matrix(stored):
            in_linear = _is_matrix(weights.get(f"{name.rpartition('.')[0]}.weight", stored))
            converted[name] = stored.to(device).to(compute if in_linear else torch.float32)
        elif kept := _kept(weights, name, linears):
            converted |= {part: tensor.to(device).contiguous() for part, tensor in kept.items()}
        else:
            wide = stored.dtype if stored.itemsize > 1 and scale_name(name) not in weights else torch.float32
            encoding = encoding_of(weights, name, linears)
            converted[name], scale, _ = quantise(real_value(weights, name, device, wide), *encoding)
            converted |= {part: tensor.to(device) for part, tensor in _rotation_marker(name, encoding).items()}
            if scale is not None:
                converted[scale_name(name)] = scale
    return converted


def as_stored(weights: Weights, linears: torch.dtype) -> dict[str, Tensor] | None:
    """The block with no matrix copied, if plain casts turn that into what `convert_block` gives."""
    tensors = dict(weights)
    for name, stored in weights.items():
        if _is_matrix(stored) and not is_scale(name):
            if kept := _kept(weights, name, linears):
                tensors |= kept
            elif linears in LARGEST or scale_name(name) in weights:
                return None
    return tensors


def _is_matrix(tensor: Tensor) -> bool:
    return tensor.ndim == 2 or is_packed(tensor)


def _kept(weights: Weights, name: str, linears: torch.dtype) -> dict[str, Tensor]:
    """A packed matrix, or one in the 8-bit type asked for, with what `Linear` needs beside it."""
    stored = weights[name]
    if is_packed(stored):
        markers = _rotation_marker(name, encoding_of(weights, name, linears))
        return {name: stored, name.removesuffix("weight") + "unpacked": torch.zeros(1, dtype=linears), **markers}
    if stored.dtype == linears and linears in LARGEST:
        return {name: stored, scale_name(name): weights.get(scale_name(name), torch.ones(len(stored), 1))}
    return {}


def _rotation_marker(name: str, encoding: Encoding) -> dict[str, Tensor]:
    if encoding.rotation == UNROTATED:
        return {}
    return {name.removesuffix("weight") + "rotation": torch.zeros(encoding.rotation, dtype=torch.int8)}
