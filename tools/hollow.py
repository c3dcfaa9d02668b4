"""Checkpoints with real headers and no data. They are sparse files, so one of 28 GB takes no room on disk."""

import json
from collections.abc import Mapping, Sequence
from math import prod
from pathlib import Path

import gguf
import numpy as np

from shared.weights.containers import ITEM_BYTES

Shapes = Mapping[str, Sequence[int]]
_ROTATED = {"format": "int8_tensorwise", "convrot": True}


def write_hollow(path: Path, shapes: Shapes, stored: str = "F16", metadata: Mapping[str, str] | None = None) -> Path:
    """Writes the large matrices as `stored`: a safetensors type, "rotated I8", or for a .gguf path a GGUF type."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".gguf":
        _write_gguf(path, shapes, stored)
    else:
        _write_safetensors(path, shapes, stored, dict(metadata or {}))
    return path


def _is_quantised(name: str, shape: Sequence[int]) -> bool:
    return len(shape) == 2 and "block" in name and min(shape) >= 256


def _write_safetensors(path: Path, shapes: Shapes, stored: str, metadata: dict[str, str]) -> None:
    kind = stored.removeprefix("rotated ")
    is_narrow = ITEM_BYTES[kind] == 1
    tensors: dict[str, tuple[str, Sequence[int]]] = {}
    markers = {}
    for name, shape in shapes.items():
        if not is_narrow or not _is_quantised(name, shape):
            tensors[name] = "F16" if is_narrow else kind, shape
            continue
        tensors[name] = kind, shape
        tensors[f"{name}_scale"] = "F32", (shape[0], 1)
        if stored != kind:
            markers[name.removesuffix(".weight")] = _ROTATED

    if markers:
        metadata["_quantization_metadata"] = json.dumps({"layers": markers})
    header: dict[str, object] = {"__metadata__": metadata} if metadata else {}
    end = 0
    for name, (dtype, shape) in tensors.items():
        start, end = end, end + ITEM_BYTES[dtype] * prod(shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)


def _write_gguf(path: Path, shapes: Shapes, stored: str) -> None:
    writer = gguf.GGUFWriter(path, "wan")
    data_bytes = 0
    for name, shape in shapes.items():
        kind = gguf.GGMLQuantizationType[stored if _is_quantised(name, shape) else "F16"]
        block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        size = prod(shape) // block_values * block_bytes
        writer.add_tensor_info(name, shape, np.dtype(np.float16), size, raw_dtype=kind)
        data_bytes += size + writer.data_alignment
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("r+b") as file:
        file.truncate(path.stat().st_size + writer.data_alignment + data_bytes)
