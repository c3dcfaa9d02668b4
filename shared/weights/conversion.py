"""Converts a block's stored tensors to the precision in which they run."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from shared.kernels.plain import LARGEST, Encoding, Kernels, Rows
from shared.kernels.rotation import GROUPS, UNROTATED, group_for
from shared.weights.linear import Weights
from shared.weights.stored import PLAIN, RUNS, StoredWeight, beside, companions, is_companion, is_packed, marker, moved


def encoding_of(weights: Weights, name: str, linears: torch.dtype) -> Encoding:
    """The dtype and rotation in which a matrix runs.

    We rotate INT8 weights, but a file's own INT8 keeps the rotation that it has: converting would round it twice.
    """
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
    """Converts one block on the device: matrices to `linears`, their biases to `compute`, and the rest to fp32.

    Packed matrices stay packed. `upload` replaces the plain copy to the device with a faster one.
    """
    upload = upload or partial(moved, device=device)
    converted = {name: upload(weights[name]).to(dtype) for name, dtype in _vectors(weights, compute)}
    for name in _matrices(weights):
        if kept := _kept_as_stored(weights, name, linears):
            converted |= {part: upload(tensor).contiguous() for part, tensor in kept.items()}
        else:
            stored = StoredWeight.of(weights, name).with_tensors(upload)
            converted |= _named(name, _convert_matrix(stored, encoding_of(weights, name, linears), compute, kernels))
            del stored  # frees it before the next matrix is uploaded
    return {name: tensor.to(device) for name, tensor in converted.items()}


def converted_shapes(weights: Weights, linears: torch.dtype, compute: torch.dtype) -> dict[str, Tensor]:
    """The result of `convert_block` as meta tensors, found without arithmetic, which is slow on the meta device."""
    empty = partial(torch.empty, device="meta")
    tensors = {name: empty(weights[name].shape, dtype=dtype) for name, dtype in _vectors(weights, compute)}
    for name in _matrices(weights):
        parts = _kept_as_stored(weights, name, linears)
        if not parts:
            shape = StoredWeight.of(weights, name).shape
            scale = empty(shape[0], 1, dtype=torch.float32) if linears in LARGEST else None
            rotation = encoding_of(weights, name, linears).rotation
            parts = _named(name, Rows(empty(shape, dtype=linears), scale, rotation))
        tensors |= {part: empty(tensor.shape, dtype=tensor.dtype) for part, tensor in parts.items()}
    return tensors


def as_stored(weights: Weights, linears: torch.dtype) -> dict[str, Tensor] | None:
    """The block's stored tensors, if plain casts turn them into the result of `convert_block`. Otherwise None.

    Such a block can be streamed straight from its file.
    """
    tensors = dict(weights)
    for name in _matrices(weights):
        if kept := _kept_as_stored(weights, name, linears):
            tensors |= kept
        elif linears in LARGEST or companions(weights, name):
            return None
    return tensors


def _matrices(weights: Weights) -> list[str]:
    return [name for name in weights if not is_companion(name) and _is_matrix(weights, name)]


def _vectors(weights: Weights, compute: torch.dtype) -> Iterator[tuple[str, torch.dtype]]:
    """The names of the biases, norms and tables, each with the dtype in which it runs."""
    for name in weights:
        if not is_companion(name) and not _is_matrix(weights, name):
            weight = name.rpartition(".")[0] + ".weight"
            in_linear = weight in weights and _is_matrix(weights, weight)
            yield name, compute if in_linear else torch.float32


def _is_matrix(weights: Weights, name: str) -> bool:
    return weights[name].ndim == 2 or is_packed(weights[name]) or beside(name, RUNS) in weights


def _kept_as_stored(weights: Weights, name: str, linears: torch.dtype) -> dict[str, Tensor]:
    """A matrix that needs no conversion, with the companions that `Linear` needs. Empty if it must be converted.

    That is a packed matrix, or one that is stored in the 8-bit encoding in which it runs.
    """
    data = weights[name]
    encoding = encoding_of(weights, name, linears)
    parts = {name: data, **companions(weights, name)}
    if is_packed(data):
        return parts | {beside(name, "unpacked"): marker(encoding.rotation, dtype=linears)}
    if linears in LARGEST and StoredWeight.of(weights, name).encoding == encoding:
        return {beside(name, "scale"): torch.ones(len(data), 1)} | parts
    return {}


def _convert_matrix(stored: StoredWeight, encoding: Encoding, compute: torch.dtype, kernels: Kernels) -> Rows:
    """Dequantises a matrix, and quantises it again if `encoding` is an 8-bit one."""
    if encoding.dtype not in LARGEST:
        return Rows(stored.real(encoding.dtype))
    if stored.rotation != UNROTATED or stored.pre_quant_scale is not None:
        return kernels.quantise(stored.real(torch.float32).contiguous(), encoding)
    # Not every card's kernels can load FP8 or bf16. Widening is exact.
    data = stored.joined
    if data.dtype not in (compute, torch.float16):
        data = data.to(compute if data.itemsize == 1 else torch.float32)
    rows = kernels.quantise(data.contiguous(), encoding)
    if stored.scale is not None and rows.scale is not None:
        rows.scale.mul_(stored.scale)  # a row's scale commutes with its rotation
    return rows


def _named(name: str, rows: Rows) -> dict[str, Tensor]:
    """A converted matrix and its companions, under their full names."""
    tensors = {name: rows.data}
    if rows.scale is not None:
        tensors[beside(name, "scale")] = rows.scale
    if rows.rotation != UNROTATED:
        tensors[beside(name, "rotation")] = marker(rows.rotation)
    return tensors
