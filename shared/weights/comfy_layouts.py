"""The tensors that each of ComfyUI's int8 and packed formats must have, checked from the header alone."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from shared.errors import UserError
from shared.kernels.unpack.types import COMFY_PACKINGS, ComfyPacking
from shared.weights.containers import TensorInfo
from shared.weights.markers import Marker
from shared.weights.parts import PaddedShape, Parts, unknown_layout

INT8 = "int8_tensorwise"
FORMATS = {INT8, *COMFY_PACKINGS}
FLOATS = "F32", "F16", "BF16"
_ONE_NUMBER = (), (1,), (1, 1)
_ROTATIONS = [4**power for power in range(1, 7)]


@dataclass(frozen=True)
class MarkedLayer:
    path: Path
    module: str
    marker: Marker
    entries: Mapping[str, TensorInfo]  # of the whole file

    def parts(self) -> Parts:
        weight = self.entries[f"{self.module}.weight"]
        if len(weight.shape) != 2:
            raise self._fault("its weight is not a matrix")
        if self.marker["format"] == INT8:
            return self._int8(weight)
        packing = COMFY_PACKINGS[self.marker["format"]]
        return self._rotated_codes(weight, packing) if packing.is_int8 else self._small_floats(weight, packing)

    def _int8(self, weight: TensorInfo) -> Parts:
        data = self._require("weight", ["I8"], [weight.shape])
        rotation = self._rotation(weight.shape[1]) if self.marker.get("convrot") else 1
        return Parts(data, weight, {"scale": self._row_scales("weight_scale", weight.shape[0])}, rotation)

    def _small_floats(self, weight: TensorInfo, packing: ComfyPacking) -> Parts:
        """mxfp8 and nvfp4, whose padding is also the number of inputs that share a scale."""
        is_nvfp4 = packing.name == "nvfp4"
        rows, width = weight.shape[0], weight.shape[1] * 8 // packing.bits
        if width % packing.padding:
            raise self._fault(f"its {width} inputs are not padded to a multiple of {packing.padding}")
        data = self._require("weight", ["U8"] if is_nvfp4 else ["F8_E4M3", "U8"], [weight.shape])
        tiled = _round_up(rows, 128), _round_up(width // packing.padding, 4)
        scale_types = ["F8_E4M3" if is_nvfp4 else "F8_E8M0", "U8"]
        companions = {"group_scales": self._require("weight_scale", scale_types, [tiled])}
        if is_nvfp4:
            companions["scale"] = self._require("weight_scale_2", FLOATS, _ONE_NUMBER)
        bias = self.entries.get(f"{self.module}.bias")
        if bias and len(bias.shape) == 1 and _round_up(bias.shape[0], packing.padding) == rows:
            rows = bias.shape[0]
        return Parts(data, TensorInfo(packing.name, PaddedShape.of((rows, width), packing.padding)), companions)

    def _rotated_codes(self, weight: TensorInfo, packing: ComfyPacking) -> Parts:
        data = self._require("weight", ["I8", "U8"], [weight.shape])
        rows, width = weight.shape[0], weight.shape[1] * 8 // packing.bits
        if packing.name == "convrot_w4a4":
            companions = {"scale": self._row_scales("weight_scale", rows)}
        else:
            companions = {"group_scales": self._group_scales(weight, packing)}
            companions["scale"] = self._row_scales("weight_s_channel", rows)
        if packing.name == "asym_w4a8_int8" and f"{self.module}.weight_codebook" in self.entries:
            companions["codebook"] = self._require("weight_codebook", FLOATS, [(16,)])
        if width % 16:
            raise self._fault(f"its {width} inputs are not a multiple of 16")
        return Parts(data, TensorInfo(packing.name, (rows, width)), companions, self._rotation(width))

    def _group_scales(self, weight: TensorInfo, packing: ComfyPacking) -> str:
        group, (rows, row_bytes) = self.marker.get("group_size", 16), weight.shape
        if not isinstance(group, int) or not (group in (4, 8) or (group > 0 and group % 16 == 0)):
            raise self._fault(f"its group_size is {group!r}")
        scales = self.entries.get(f"{self.module}.weight_s_rel")
        if not scales or len(scales.shape) != 2 or 0 in scales.shape:
            raise self._fault('it lacks a matrix "weight_s_rel"')
        groups = scales.shape[1]
        if (bits := 8 * row_bytes / (groups * group)) != packing.bits:
            raise unknown_layout(self.path, f"{bits:g}-bit {packing.name}", self.module)
        return self._require("weight_s_rel", ["F8_E4M3", "U8", "F32"], [(rows, groups)])

    def _row_scales(self, leaf: str, rows: int) -> str:
        return self._require(leaf, FLOATS, [(rows, 1), (rows,), *_ONE_NUMBER])

    def _rotation(self, width: int) -> int:
        group = self.marker.get("convrot_groupsize", 256)
        if group not in _ROTATIONS or width % group:
            raise self._fault(f"its convrot_groupsize {group!r} is not a power of 4 that divides its {width} inputs")
        return int(group)

    def _require(self, leaf: str, types: Collection[str], shapes: Collection[tuple[int, ...]]) -> str:
        """The full name of a tensor that the format needs."""
        name = f"{self.module}.{leaf}"
        if not (entry := self.entries.get(name)):
            raise self._fault(f'it lacks "{leaf}"')
        if entry.type not in types or entry.shape not in shapes:
            needed = f"{next(iter(types))} {list(next(iter(shapes)))}"
            raise self._fault(f'its "{leaf}" is {entry.type} {list(entry.shape)} instead of {needed}')
        return name

    def _fault(self, cause: str) -> UserError:
        return UserError(
            f'"{self.path}" marks "{self.module}" as {self.marker["format"]}, but {cause}. Use another file.'
        )


def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple
