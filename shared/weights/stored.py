"""A weight in its stored, possibly quantised form, and how to dequantise it.

A weight's companions are the tensors that say how it is quantised.
A marker here is a companion of which only the shape and dtype matter. (ComfyUI's JSON markers are in `markers.py`.)
Whatever the file's format, these companions may lie beside `M.weight`:

- `M.scale`: fp32 [rows, 1], which multiplies each row.
- `M.rotation`: a marker, whose length is the size of the groups of inputs that are rotated.
- `M.pre_quant_scale`: fp32 [inputs], which multiplies the layer's input, and so each column.
- `M.<one of COMFY_PACKINGS>`: a marker of shape [0, rows, inputs]. The weight is then uint8 codes.
- `M.group_scales` and `M.codebook`, where that packing has them.
- `M.runs`: a marker. The weight is then [runs, rows in a run, inputs], an unquantised view of a fused matrix.

A matrix that GGUF has packed is uint8 [rows, blocks, bytes].
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from shared.kernels.plain import Encoding, Kernels, Rows
from shared.kernels.rotation import UNROTATED, rotate
from shared.kernels.unpack.comfy_twin import PIECE, ComfyMatrix, unpack_rows
from shared.kernels.unpack.types import BY_BYTES, COMFY_PACKINGS, ComfyPacking

TENSORS = "scale", "pre_quant_scale", "group_scales", "codebook"  # the companions that are not markers
RUNS = "runs"
COMPANIONS = *TENSORS, "rotation", RUNS, *COMFY_PACKINGS
PLAIN = Kernels()


def beside(weight: str, companion: str) -> str:
    """The full name of a weight's companion: `M.weight` and `scale` give `M.scale`."""
    return weight.removesuffix("weight") + companion


def is_companion(name: str) -> bool:
    return name.rpartition(".")[2] in COMPANIONS


def companions(tensors: Mapping[str, Tensor], weight: str) -> dict[str, Tensor]:
    """The companions that a weight has, under their full names."""
    names = (beside(weight, leaf) for leaf in COMPANIONS)
    return {name: tensors[name] for name in names if name in tensors}


def is_packed(tensor: Tensor) -> bool:
    return tensor.dtype == torch.uint8


def marker(*shape: int, dtype: torch.dtype = torch.int8) -> Tensor:
    """A tensor that only records a shape and a dtype. Being a tensor, it moves with the rest of a block's weights."""
    return torch.zeros(shape, dtype=dtype, device="cpu")


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """The tensor on the device. Only the CPU and CUDA have FP8 and fp64, so for others those are converted first."""
    if device.type not in ("cpu", "cuda") and tensor.is_floating_point() and tensor.itemsize in (1, 8):
        tensor = tensor.to(torch.float16 if tensor.itemsize == 1 else torch.float32)  # fp16 holds any FP8 exactly
    return tensor.to(device)


class StoredWeight(NamedTuple):
    """A weight together with its companions."""

    data: Tensor
    shape: tuple[int, ...]  # when unpacked
    rotation: int = UNROTATED
    packing: ComfyPacking | None = None
    scale: Tensor | None = None
    pre_quant_scale: Tensor | None = None
    group_scales: Tensor | None = None
    codebook: Tensor | None = None

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor], name: str) -> "StoredWeight":
        """Collects the weight of this name and its companions."""
        data = tensors[name]
        found = {leaf: tensors[beside(name, leaf)] for leaf in COMPANIONS if beside(name, leaf) in tensors}
        packing = next((packing for leaf, packing in COMFY_PACKINGS.items() if leaf in found), None)
        shape = tuple(found[packing.name].shape[1:] if packing else data.shape)
        if is_packed(data) and not packing:
            rows, blocks, block_bytes = shape
            shape = rows, blocks * BY_BYTES[block_bytes].values
        if RUNS in found:
            shape = shape[0] * shape[1], shape[2]
        rotation = len(found["rotation"]) if "rotation" in found else UNROTATED
        return cls(data, shape, rotation, packing, *(found.get(leaf) for leaf in TENSORS))

    @property
    def encoding(self) -> Encoding | None:
        """The encoding in which it can be multiplied with no further rounding, perhaps after unpacking, or None."""
        if self.pre_quant_scale is not None:
            return None
        if self.packing and self.packing.is_int8:
            return Encoding(torch.int8, self.rotation)
        return None if is_packed(self.data) else Encoding(self.data.dtype, self.rotation)

    @property
    def joined(self) -> Tensor:
        """The data, with any runs of rows joined into one matrix."""
        return self.data if is_packed(self.data) else self.data.reshape(self.shape)

    def with_tensors(self, change: Callable[[Tensor], Tensor]) -> "StoredWeight":
        """A copy with `change` applied to the data and to each companion."""
        tensors = (getattr(self, leaf) for leaf in TENSORS)
        changed = (None if tensor is None else change(tensor) for tensor in tensors)
        return StoredWeight(change(self.data), self.shape, self.rotation, self.packing, *changed)

    def to(self, device: torch.device) -> "StoredWeight":
        return self.with_tensors(lambda tensor: moved(tensor, device))

    def select(self, rows: Tensor) -> "StoredWeight":
        """The weight with only these rows, as for an embedding's lookup."""
        data = unpack_rows(self._comfy_matrix(), rows) if self.packing else self.joined[rows]
        scale = self._scale_after_unpacking
        if scale is not None:
            scale = scale[rows]
        shape = len(rows), *self.shape[1:]
        return StoredWeight(data, shape, self.rotation, scale=scale, pre_quant_scale=self.pre_quant_scale)

    def unpacked(self, dtype: torch.dtype, kernels: Kernels) -> Rows:
        """The weight unpacked, but still rotated and without `pre_quant_scale`. Packed floats come out in `dtype`."""
        data = self.joined
        if is_packed(data):
            data = kernels.unpack(self._comfy_matrix() if self.packing else data, dtype)
        return Rows(data, self._scale_after_unpacking, self.rotation)

    def real(self, dtype: torch.dtype, kernels: Kernels = PLAIN) -> Tensor:
        """The weight fully dequantised, as a plain linear layer would hold it. The result may be `data` itself."""
        data, scale, rotation = self.unpacked(dtype, kernels)
        if rotation == UNROTATED and self.pre_quant_scale is None:
            return data.to(dtype) if scale is None else data.to(dtype, copy=True).mul_(scale)
        out = torch.empty_like(data, dtype=dtype)
        step = max(PIECE // data.shape[1], 1)  # rows at a time, which bounds the fp32 temporaries
        for start in range(0, len(data), step):
            rows = slice(start, start + step)
            values = rotate(Rows(data[rows], None if scale is None else scale[rows]).scaled(), rotation)
            out[rows] = values if self.pre_quant_scale is None else values * self.pre_quant_scale
        return out

    @property
    def _scale_after_unpacking(self) -> Tensor | None:
        """The scale that is left to apply. Unpacking mxfp8 or nvfp4 has already applied it."""
        return None if self.packing and not self.packing.is_int8 else self.scale

    def _comfy_matrix(self) -> ComfyMatrix:
        assert self.packing is not None
        return ComfyMatrix(self.packing, self.shape, self.data, self.scale, self.group_scales, self.codebook)
