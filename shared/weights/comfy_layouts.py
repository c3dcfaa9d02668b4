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
_ONE_NUMBER = (), (1,), (1, 1)  # the shapes that a scalar may have
_ROTATIONS = [4**power for power in range(1, 7)]  # the allowed sizes of a group of rotated inputs


@dataclass(frozen=True)
class MarkedLayer:
    """A layer whose marker names one of `FORMATS`."""

    path: Path
    module: str
    marker: Marker
    entries: Mapping[str, TensorInfo]  # of the whole file

    def parts(self) -> Parts:
        """Finds the layer's tensors, or raises an error that names the one that is missing or misshapen."""
        weight = self.entries[f"{self.module}.weight"]
        if len(weight.shape) != 2:
            raise self._error("its weight is not a matrix")
        if self.marker["format"] == INT8:
            return self._int8(weight)
        packing = COMFY_PACKINGS[self.marker["format"]]
        return self._rotated_codes(weight, packing) if packing.is_int8 else self._small_floats(weight, packing)

    def _int8(self, weight: TensorInfo) -> Parts:
        data = self._require("weight", ["I8"], [weight.shape])
        rotation = self._rotation(weight.shape[1]) if self.marker.get("convrot") else 1
        return Parts(data, weight, {"scale": self._row_scales("weight_scale", weight.shape[0])}, rotation)

    def _small_floats(self, weight: TensorInfo, packing: ComfyPacking) -> Parts:
        """The parts of an mxfp8 or nvfp4 layer. There, `padding` is also the number of inputs that share a scale."""
        is_nvfp4 = packing.name == "nvfp4"
        rows, width = _unpacked_shape(weight, packing)
        if width % packing.padding:
            raise self._error(f"its {width} inputs are not padded to a multiple of {packing.padding}")
        data = self._require("weight", ["U8"] if is_nvfp4 else ["F8_E4M3", "U8"], [weight.shape])
        tiled = _round_up(rows, 128), _round_up(width // packing.padding, 4)  # the scales come in tiles of 128 by 4
        scale_types = ["F8_E4M3" if is_nvfp4 else "F8_E8M0", "U8"]
        companions = {"group_scales": self._require("weight_scale", scale_types, [tiled])}
        if is_nvfp4:
            companions["scale"] = self._require("weight_scale_2", FLOATS, _ONE_NUMBER)
        # The bias is not padded, so it tells the true number of rows.
        bias = self.entries.get(f"{self.module}.bias")
        if bias and len(bias.shape) == 1 and _round_up(bias.shape[0], packing.padding) == rows:
            rows = bias.shape[0]
        return Parts(data, TensorInfo(packing.name, PaddedShape.of((rows, width), packing.padding)), companions)

    def _rotated_codes(self, weight: TensorInfo, packing: ComfyPacking) -> Parts:
        """The parts of a layer whose packed codes unpack to rotated INT8."""
        data = self._require("weight", ["I8", "U8"], [weight.shape])
        rows, width = _unpacked_shape(weight, packing)
        if packing.name == "convrot_w4a4":
            companions = {"scale": self._row_scales("weight_scale", rows)}
        else:
            companions = {"group_scales": self._group_scales(weight, packing)}
            companions["scale"] = self._row_scales("weight_s_channel", rows)
        if packing.name == "asym_w4a8_int8" and f"{self.module}.weight_codebook" in self.entries:
            companions["codebook"] = self._require("weight_codebook", FLOATS, [(16,)])
        if width % 16:
            raise self._error(f"its {width} inputs are not a multiple of 16")
        return Parts(data, TensorInfo(packing.name, (rows, width)), companions, self._rotation(width))

    def _group_scales(self, weight: TensorInfo, packing: ComfyPacking) -> str:
        """The name of the tensor that holds a scale for each group of inputs."""
        rows, row_bytes = weight.shape
        group = self.marker.get("group_size", 16)
        if not isinstance(group, int) or not (group in (4, 8) or (group > 0 and group % 16 == 0)):
            raise self._error(f"its group_size is {group!r}")
        scales = self.entries.get(f"{self.module}.weight_s_rel")
        if not scales or len(scales.shape) != 2 or 0 in scales.shape:
            raise self._error('it lacks a matrix "weight_s_rel"')
        groups = scales.shape[1]
        bits = 8 * row_bytes / (groups * group)
        if bits != packing.bits:
            raise unknown_layout(self.path, f"{bits:g}-bit {packing.name}", self.module)
        return self._require("weight_s_rel", ["F8_E4M3", "U8", "F32"], [(rows, groups)])

    def _row_scales(self, leaf: str, rows: int) -> str:
        return self._require(leaf, FLOATS, [(rows, 1), (rows,), *_ONE_NUMBER])

    def _rotation(self, width: int) -> int:
        group = self.marker.get("convrot_groupsize", 256)
        if group not in _ROTATIONS or width % group:
            raise self._error(f"its convrot_groupsize {group!r} is not a power of 4 that divides its {width} inputs")
        return int(group)

    def _require(self, leaf: str, types: Collection[str], shapes: Collection[tuple[int, ...]]) -> str:
        """Checks that the layer has this tensor, in one of these types and shapes, and returns its full name."""
        name = f"{self.module}.{leaf}"
        entry = self.entries.get(name)
        if not entry:
            raise self._error(f'it lacks "{leaf}"')
        if entry.type not in types or entry.shape not in shapes:
            needed = f"{next(iter(types))} {list(next(iter(shapes)))}"
            raise self._error(f'its "{leaf}" is {entry.type} {list(entry.shape)} instead of {needed}')
        return name

    def _error(self, cause: str) -> UserError:
        return UserError(
            f'"{self.path}" marks "{self.module}" as {self.marker["format"]}, but {cause}. Use another file.'
        )


def _unpacked_shape(weight: TensorInfo, packing: ComfyPacking) -> tuple[int, int]:
    rows, row_bytes = weight.shape
    return rows, row_bytes * 8 // packing.bits


def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple
