"""Takes one of the matrices out of a fused one, such as Q out of QKV, in whatever format it is stored."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from shared.kernels.unpack.comfy_twin import scale_offsets
from shared.kernels.unpack.types import COMFY_PACKINGS
from shared.weights.parts import Cut, Piece
from shared.weights.stored import RUNS, StoredWeight, beside, companions, marker

_TILE_ROWS = 128  # of the scales of mxfp8 and nvfp4


def renamed_weights(tensors: Mapping[str, Tensor], pieces: Mapping[str, Sequence[Piece]]) -> dict[str, Tensor]:
    """The pieces that each stored tensor holds, with their companions."""
    renamed: dict[str, Tensor] = {}
    for stored, held in pieces.items():
        for name, cut in held:
            if cut and stored.endswith(".weight"):
                renamed |= {beside(name, leaf): tensor for leaf, tensor in _cut_weight(tensors, stored, cut).items()}
            else:
                renamed[name] = cut_rows(tensors[stored], cut) if cut else tensors[stored]
                renamed |= {beside(name, leaf): tensor for leaf, tensor in _by_leaf(tensors, stored).items()}
    return renamed


def cut_rows(tensor: Tensor, cut: Cut) -> Tensor:
    """Those rows of a tensor. They are a view if they are neighbours, and otherwise a copy."""
    return _runs(tensor, cut).flatten(0, 1)


def _cut_weight(tensors: Mapping[str, Tensor], name: str, cut: Cut) -> dict[str, Tensor]:
    """Those rows of a weight, as "weight" and its companions. An unquantised weight is never copied."""
    stored = StoredWeight.of(tensors, name)
    found = _by_leaf(tensors, name)
    if cut.run and not found and stored.data.itemsize > 1:
        return {"weight": _runs(stored.data, cut), RUNS: marker(0)}

    rows, inputs = stored.shape
    found["weight"] = cut_rows(stored.data[:rows], cut)  # without any rows of padding
    if stored.scale is not None:
        found["scale"] = cut_rows(stored.scale[:rows], cut)
    if stored.packing and stored.group_scales is not None:
        is_tiled = not stored.packing.is_int8
        scales = stored.group_scales
        found["group_scales"] = _cut_tiles(scales, rows, cut) if is_tiled else cut_rows(scales, cut)
    for packing in found.keys() & COMFY_PACKINGS:
        found[packing] = marker(0, rows // cut.parts, inputs)
    return found


def _by_leaf(tensors: Mapping[str, Tensor], name: str) -> dict[str, Tensor]:
    return {companion.rpartition(".")[2]: tensor for companion, tensor in companions(tensors, name).items()}


def _runs(tensor: Tensor, cut: Cut) -> Tensor:
    """A view of the cut's rows, as [runs, rows in a run, ...]."""
    run = cut.run or len(tensor) // cut.parts
    return tensor.unflatten(0, (-1, cut.parts, run))[:, cut.number]


def _cut_tiles(scales: Tensor, rows: int, cut: Cut) -> Tensor:
    """The cut's share of scales that are stored in tiles."""
    if (cut.run or rows // cut.parts) % _TILE_ROWS == 0:
        return cut_rows(scales, cut)
    taken = cut_rows(torch.arange(rows), cut)
    groups = scales.shape[1]
    tiled = scales.new_zeros(len(taken) + -len(taken) % _TILE_ROWS, groups)
    places = scale_offsets(torch.arange(len(taken)), groups, groups)
    tiled.view(-1)[places] = scales.flatten()[scale_offsets(taken, groups, groups)]
    return tiled
