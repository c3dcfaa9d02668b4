"""Sorts a file's tensors into the model's own and those that say how each is quantised. Needs no torch."""

import re
from collections.abc import Mapping
from dataclasses import replace
from math import prod
from pathlib import Path

from shared.errors import UserError
from shared.kernels.unpack.types import PACKINGS
from shared.weights.comfy_layouts import FLOATS, FORMATS, MarkedLayer
from shared.weights.containers import Header, TensorInfo
from shared.weights.markers import Marker, read_markers
from shared.weights.parts import Parts, can_be, unknown_layout

_SCALES = (".weight_scale", ".scale_weight", ".weight._scale")
# Tensors that are ignored: markers, and fixed scales for activations, which we measure for each token instead.
_UNUSED = re.compile(r"(^|\.)(scaled_fp8|scale_input|input_scale|output_scale|comfy_quant|comfy_attention\.config)$")
_FP8_FORMATS = {"float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2"}
_WEIGHT_TYPES = {"F64", *FLOATS, "I8", *_FP8_FORMATS.values(), *PACKINGS}
_REFUSED = {  # unsupported formats, by the last word of a tensor's name that no marker accounts for
    "weight_scale_2": "unmarked NVFP4",
    "weight_global_scale": "compressed-tensors NVFP4",
    "weight_s_rel": "unmarked w4a8",
    "weight_correction": "corrected w4a8",
    "weight_codebook": "codebook",
    "_shift": "quanto int4",
    "qweight": "4-bit (GPTQ, AWQ or SVDQuant)",
    "absmax": "bitsandbytes",
}


def find_parts(path: Path, header: Header, skip_extras: bool = False) -> dict[str, Parts]:
    """The parts of each of the model's tensors, by its name. Refuses formats that are not supported.

    With `skip_extras`, unknown vectors beside a marked layer are left out, as ComfyUI leaves them out.
    """
    entries = header.entries
    markers = read_markers(path, header)
    _check_markers(path, markers, entries)
    marked = {
        f"{module}.weight": MarkedLayer(path, module, marker, entries).parts()
        for module, marker in markers.items()
        if marker["format"] in FORMATS
    }
    used = _companions_of(marked)
    for name in entries:
        if name.endswith(".int8_weight"):
            raise UserError(
                f'"{path}" holds TurboDiffusion\'s own 8-bit weights ("{name}"), a layout that Reelwright does not '
                'read. Use the file without "-quant" in its name: it is converted to 8 bits as it loads.'
            )
        layout = _REFUSED.get(name.rpartition(".")[2])
        if layout and name not in used:
            raise unknown_layout(path, layout, name)

    parts = {}
    for stored, entry in entries.items():
        name = stored.removesuffix("._data")  # quanto's suffix
        if name.endswith(".weight"):
            module = name.removesuffix(".weight")
            part = marked.get(name) or _scaled(path, module, stored, markers.get(module), entries)
            parts[name] = _with_pre_quant_scale(path, module, part, entries)
        elif not _UNUSED.search(name) and not _is_extra(name, entry, marked, skip_extras):
            parts[name] = Parts(stored, entry)
    used = _companions_of(parts)
    return {name: part for name, part in parts.items() if name not in used}


def _check_markers(path: Path, markers: Mapping[str, Marker], entries: Mapping[str, TensorInfo]) -> None:
    """Refuses a marker that names an unsupported format, or a layer that the file lacks."""
    for module, marker in markers.items():
        stated = marker["format"]
        if stated not in FORMATS and stated not in _FP8_FORMATS:
            raise unknown_layout(path, stated, module)
        if marker.get("quarot"):  # its rotation matrix differs between versions of the format
            raise unknown_layout(path, "quarot", module)
        if marker.get("convrot") and stated in (*_FP8_FORMATS, "mxfp8", "nvfp4"):
            raise unknown_layout(path, f"rotated {stated}", module)
        # If this marker were ignored, its layer might be read as unquantised, which would give noise.
        if stated in FORMATS and f"{module}.weight" not in entries:
            raise UserError(f'"{path}" marks "{module}" as {stated}, but has no such layer. Use another file.')


def _scaled(path: Path, module: str, stored: str, marker: Marker | None, entries: Mapping[str, TensorInfo]) -> Parts:
    """The parts of a weight that is neither packed nor rotated: its values, and a scale if it has one."""
    entry = entries[stored]
    if entry.type == "U8" and marker:
        entry = entry._replace(type=_FP8_FORMATS[marker["format"]])
    if entry.type not in _WEIGHT_TYPES:
        raise unknown_layout(path, entry.type, stored)
    scale = next((module + suffix for suffix in _SCALES if module + suffix in entries), None)
    if not scale:
        return Parts(stored, entry)
    per_row = entry.shape[:1] + (1,) * (len(entry.shape) - 1)
    if prod(entries[scale].shape) != 1 and entries[scale].shape != per_row:
        raise unknown_layout(path, "unmarked block-scaled", scale)
    return Parts(stored, entry, {"scale": scale})


def _with_pre_quant_scale(path: Path, module: str, part: Parts, entries: Mapping[str, TensorInfo]) -> Parts:
    """Adds the factor for each input that smoothed (AWQ) layers have."""
    name = f"{module}.pre_quant_scale"
    factors = entries.get(name)
    if not factors:
        return part
    shape = part.entry.shape
    if factors.type not in FLOATS or len(shape) != 2 or not can_be(shape, (shape[0], prod(factors.shape))):
        raise UserError(f'"{path}" holds "{name}", which is not one number for each input. Use another file.')
    return replace(part, companions=part.companions | {"pre_quant_scale": name})


def _is_extra(name: str, entry: TensorInfo, marked: Mapping[str, Parts], skip_unknown: bool) -> bool:
    """Whether a tensor lies beside a marked layer whose format does not use it, and can be left out."""
    module, _, leaf = name.rpartition(".")
    layer = marked.get(f"{module}.weight")
    if not layer or leaf == "bias":
        return False
    return leaf == "scale_weight" or (skip_unknown and prod(entry.shape) <= max(layer.entry.shape))


def _companions_of(parts: Mapping[str, Parts]) -> set[str]:
    return {name for part in parts.values() for name in part.companions.values()}
