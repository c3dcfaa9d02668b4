"""Loads a checkpoint's tensors in the layout that `stored.py` describes, whatever the file's format.

They are views of a read-only memory map, and must never be written to.
"""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from shared.kernels.rotation import UNROTATED
from shared.kernels.unpack.types import BY_BYTES, COMFY_PACKINGS
from shared.weights.header import Shapes, read_header
from shared.weights.mapping import DTYPES, map_as_stored
from shared.weights.parts import Parts
from shared.weights.quantised_formats import find_parts
from shared.weights.stored import StoredWeight, beside, companions, is_companion, is_packed, marker


def map_tensors(path: Path, skip_extras: bool = False) -> dict[str, Tensor]:
    """Memory-maps every weight and its companions, such as scales, which are renamed as in `stored.py`.

    For `skip_extras`, see `find_parts`.
    """
    parts = find_parts(path, read_header(path), skip_extras)
    stored = map_as_stored(path)
    tensors = {}
    for name, part in parts.items():
        kind, shape = part.entry
        data = stored[part.data]
        data = data.view(torch.uint8 if kind in COMFY_PACKINGS else DTYPES.get(kind, data.dtype))
        if "scale" in part.companions and len(shape) != 2:
            # Only matrices stay quantised.
            tensors[name] = data.float() * stored[part.companions["scale"]].float()
        else:
            tensors[name] = data
            tensors |= {beside(name, leaf): tensor for leaf, tensor in _companions(part, stored).items()}
    return tensors


def without_padding(tensors: Mapping[str, Tensor], shapes: Shapes) -> dict[str, Tensor]:
    """The tensors, with each padded matrix's marker set to the true shape, so that unpacking crops the padding."""
    cropped = dict(tensors)
    for name, shape in shapes.items():
        for packing in COMFY_PACKINGS:
            if beside(name, packing) in tensors and len(shape) == 2:
                cropped[beside(name, packing)] = marker(0, *shape)
    return cropped


def reshaped(tensors: Mapping[str, Tensor], shapes: Shapes) -> dict[str, Tensor]:
    """The tensors, with each that is stored in another shape in its true one. Only matrices stay quantised."""
    restored = dict(tensors)
    for name, shape in shapes.items():
        stored = StoredWeight.of(tensors, name)
        if stored.shape == shape or (stored.packing and len(shape) == 2):  # ComfyUI's differ only by padding
            continue
        data = stored.data
        if is_packed(data) and len(shape) == 2 and shape[1] % BY_BYTES[data.shape[2]].values == 0:
            restored[name] = data.view(shape[0], -1, data.shape[2])
        elif is_packed(data) or companions(tensors, name):
            restored[name] = stored.real(torch.float32).view(shape)
            for companion in companions(tensors, name):
                del restored[companion]
        else:
            restored[name] = data.view(shape)
    return restored


def real_value(tensors: Mapping[str, Tensor], name: str, device: torch.device, dtype: torch.dtype) -> Tensor:
    """One weight, dequantised. It is copied to the device in its stored form, and converted there."""
    return StoredWeight.of(tensors, name).to(device).real(dtype)


def real_values(tensors: Mapping[str, Tensor], device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
    """All weights, dequantised on the device."""
    return {name: real_value(tensors, name, device, dtype) for name in tensors if not is_companion(name)}


def _companions(part: Parts, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """One weight's companions, in the dtypes and shapes that `stored.py` describes."""
    kind, shape = part.entry
    found = {}
    for leaf, name in part.companions.items():
        tensor = stored[name]
        if leaf == "group_scales":
            found[leaf] = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
        elif leaf == "scale":
            found[leaf] = tensor.float().view(-1, 1).expand(shape[0], 1)
        else:
            found[leaf] = tensor.float().flatten()
    if part.rotation != UNROTATED:
        found["rotation"] = marker(part.rotation)
    if kind in COMFY_PACKINGS:
        found[kind] = marker(0, *shape)
    return found
