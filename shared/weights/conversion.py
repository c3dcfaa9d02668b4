"""A block's stored tensors, converted to the form in which they run."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from shared.kernels.plain import LARGEST, Encoding, Kernels, Rows
from shared.kernels.rotation import GROUPS, UNROTATED, group_for
from shared.weights.linear import Weights
from shared.weights.stored import PLAIN, StoredWeight, beside, companions, is_companion, is_packed, marker, moved


def encoding_of(weights: Weights, name: str, linears: torch.dtype) -> Encoding:
    """How a matrix runs. INT8 is rotated, but a file's own INT8 is taken as it is: converting would round it twice."""
    if linears != torch.int8:
        return Encoding(linears)
    stored = StoredWeight.of(weights, name)
    if stored.encoding == Encoding(linears, stored.rotation) and stored.rotation in GROUPS:
        return Encoding(linears, stored.rotation)
    return Encoding(linears, group_for(stored.shape[1]))


def convert_block(
    weights: Weights,
    linears: torch.dtype,
    compute: torch.dtype,
    device: torch.device,
    kernels: Kernels = PLAIN,
    upload: Callable[[Tensor], Tensor] | None = None,
) -> dict[str, Tensor]:
    """One block as it runs: matrices in `linears` unless packed, their biases in `compute`, the rest in fp32.

    `upload` is a faster way to the device than a plain copy.
    """
    upload = upload or partial(moved, device=device)
    converted = {name: upload(weights[name]).to(dtype) for name, dtype in _vectors(weights, compute)}
    for name in _matrices(weights):
        if kept := _kept(weights, name, linears):
            converted |= {part: upload(tensor).contiguous() for part, tensor in kept.items()}
        else:
            stored = StoredWeight.of(weights, name).with_tensors(upload)
            converted |= _named(name, _convert(stored, encoding_of(weights, name, linears), compute, kernels))
            del stored  # before the next one arrives
    return {name: tensor.to(device) for name, tensor in converted.items()}


def converted_shapes(weights: Weights, linears: torch.dtype, compute: torch.dtype) -> dict[str, Tensor]:
    """What `convert_block` gives, as meta tensors. It does no arithmetic, which is slow on the meta device."""
    empty = partial(torch.empty, device="meta")
    tensors = {name: empty(weights[name].shape, dtype=dtype) for name, dtype in _vectors(weights, compute)}
    for name in _matrices(weights):
        if not (parts := _kept(weights, name, linears)):
            shape = weights[name].shape
            scale = empty(shape[0], 1, dtype=torch.float32) if linears in LARGEST else None
            parts = _named(name, Rows(empty(shape, dtype=linears), scale, encoding_of(weights, name, linears).rotation))
        tensors |= {part: empty(tensor.shape, dtype=tensor.dtype) for part, tensor in parts.items()}
    return tensors


def as_stored(weights: Weights, linears: torch.dtype) -> dict[str, Tensor] | None:
    """The block with no matrix copied, if plain casts turn that into what `convert_block` gives."""
    tensors = dict(weights)
    for name in _matrices(weights):
        if kept := _kept(weights, name, linears):
            tensors |= kept
        elif linears in LARGEST or companions(weights, name):
            return None
    return tensors


def _matrices(weights: Weights) -> list[str]:
    return [name for name, tensor in weights.items() if not is_companion(name) and _is_matrix(tensor)]


def _vectors(weights: Weights, compute: torch.dtype) -> Iterator[tuple[str, torch.dtype]]:
    """The biases, norms and tables, each with the type in which it runs."""
    for name, tensor in weights.items():
        if not is_companion(name) and not _is_matrix(tensor):
            in_linear = _is_matrix(weights.get(f"{name.rpartition('.')[0]}.weight", tensor))
            yield name, compute if in_linear else torch.float32


def _is_matrix(tensor: Tensor) -> bool:
    return tensor.ndim == 2 or is_packed(tensor)


def _kept(weights: Weights, name: str, linears: torch.dtype) -> dict[str, Tensor]:
    """A packed matrix, or one in the 8-bit encoding in which it runs, with what `Linear` needs beside it."""
    data, encoding = weights[name], encoding_of(weights, name, linears)
    parts = {name: data, **companions(weights, name)}
    if is_packed(data):
        return parts | {beside(name, "unpacked"): marker(encoding.rotation, dtype=linears)}
    if linears in LARGEST and StoredWeight.of(weights, name).encoding == encoding:
        return {beside(name, "scale"): torch.ones(len(data), 1)} | parts
    return {}


def _convert(stored: StoredWeight, encoding: Encoding, compute: torch.dtype, kernels: Kernels) -> Rows:
    if encoding.dtype not in LARGEST:
        return Rows(stored.real(encoding.dtype))
    if stored.rotation != UNROTATED or stored.pre_quant_scale is not None:
        return kernels.quantise(stored.real(torch.float32).contiguous(), encoding)
    # Not every card's kernels can load FP8 or bf16. Widening is exact.
    data = stored.data
    if data.dtype not in (compute, torch.float16):
        data = data.to(compute if data.itemsize == 1 else torch.float32)
    rows = kernels.quantise(data.contiguous(), encoding)
    if stored.scale is not None and rows.scale is not None:
        rows.scale.mul_(stored.scale)  # a row's scale commutes with its rotation
    return rows


def _named(name: str, rows: Rows) -> dict[str, Tensor]:
    tensors = {name: rows.data}
    if rows.scale is not None:
        tensors[beside(name, "scale")] = rows.scale
    if rows.rotation != UNROTATED:
        tensors[beside(name, "rotation")] = marker(rows.rotation)
    return tensors
