"""The ways in which files store 8-bit weights. In all that we read, a weight is its stored value times a scale."""

import json
import re
from math import prod
from pathlib import Path
from typing import NamedTuple

from shared.errors import UserError
from shared.kernels.unpack.types import PACKINGS
from shared.weights.containers import Entry, Header

_SCALES = (".scale_weight", ".weight_scale", ".weight._scale")
# Markers, and scales for activations: ours are measured per token.
_UNUSED = re.compile(r"(^|\.)(scaled_fp8|scale_input|input_scale|output_scale|comfy_quant)$")
_FORMATS = {"float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2"}
_WEIGHT_TYPES = {"F64", "F32", "F16", "BF16", "I8", *_FORMATS.values(), *PACKINGS}
_REFUSED = {
    "weight_scale_2": "NVFP4",
    "weight_global_scale": "NVFP4",
    "pre_quant_scale": "smoothed (AWQ)",
    "_shift": "quanto int4",
    "qweight": "4-bit (GPTQ, AWQ or SVDQuant)",
    "absmax": "bitsandbytes",
}


class Parts(NamedTuple):
    """Where a file keeps one tensor of the model."""

    data: str
    scale: str | None
    entry: Entry


def find_parts(path: Path, header: Header) -> dict[str, Parts]:
    def refuse(layout: str, name: str) -> UserError:
        return UserError(
            f'"{path}" holds {layout} weights ("{name}"), a layout that Reelwright does not read. '
            "Use a 16-bit, fp8, quanto int8 or GGUF file."
        )

    entries, formats = header.entries, _stated_formats(path, header)
    for name in entries:
        if layout := _REFUSED.get(name.rpartition(".")[2]):
            raise refuse(layout, name)
    for module, stated in formats.items():
        if stated not in _FORMATS:
            raise refuse(stated, module)
    parts = {}
    for stored, entry in entries.items():
        name = stored.removesuffix("._data")
        module, scale = name.removesuffix(".weight"), None
        if name != module:
            scale = next((module + suffix for suffix in _SCALES if module + suffix in entries), None)
            if entry.type == "U8":  # metadata may name a module without the file's prefix
                described = (kind for layer, kind in formats.items() if f".{module}".endswith(f".{layer}"))
                entry = entry._replace(type=_FORMATS.get(next(described, ""), "U8"))
            if entry.type not in _WEIGHT_TYPES:
                raise refuse(entry.type, stored)
            per_row = (*entry.shape[:1], *[1] * (len(entry.shape) - 1))
            if scale and prod(entries[scale].shape) != 1 and entries[scale].shape != per_row:
                raise refuse("block-scaled", scale)
        parts[name] = Parts(stored, scale, entry)
    scales = {part.scale for part in parts.values()}
    return {name: part for name, part in parts.items() if name not in scales and not _UNUSED.search(name)}


def _stated_formats(path: Path, header: Header) -> dict[str, str]:
    try:
        layers = json.loads(header.metadata.get("_quantization_metadata", "{}")).get("layers", {})
        layers |= {name.removesuffix(".comfy_quant"): json.loads(note) for name, note in header.notes.items()}
        return {
            module: layer if isinstance(layer, str) else "rotated " * bool(layer.get("convrot")) + layer["format"]
            for module, layer in layers.items()
        }
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(
            f'"{path}" describes its quantisation in a way that Reelwright cannot read ({error}). Use another file.'
        ) from error
