"""Tensors from a checkpoint, memory-mapped so that only what is touched is read. They must never be written to.

Whatever the file's layout, an 8-bit `M.weight` may have an `M.scale` (fp32, [rows, 1]) beside it, and a matrix that
GGUF has packed is uint8 [rows, blocks, bytes].
"""

import json
import mmap
import warnings
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from shared.kernels.unpack.twin import unpack
from shared.kernels.unpack.types import PACKINGS
from shared.weights.containers import container, reading
from shared.weights.header import read_header, weight_files
from shared.weights.layouts import find_parts

_FP8 = {"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2}
_GGUF = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_INTEGERS = {"I8": torch.int8, "U8": torch.uint8, "I16": torch.int16, "I32": torch.int32, "I64": torch.int64}
_SAFETENSORS = _FP8 | _GGUF | _INTEGERS | {"F64": torch.float64, "BOOL": torch.bool}


def map_tensors(path: Path) -> dict[str, Tensor]:
    parts, stored = find_parts(path, read_header(path)), map_as_stored(path)
    tensors = {}
    for name, part in parts.items():
        data = tensors[name] = stored[part.data].view(_FP8.get(part.entry.type, stored[part.data].dtype))
        if part.scale and data.ndim == 2:
            tensors[scale_name(name)] = stored[part.scale].float().view(-1, 1).expand(len(data), 1)
        elif part.scale:
            tensors[name] = data.float() * stored[part.scale].float()
    return tensors


def map_as_stored(path: Path) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for file in weight_files(path):
        with reading(file), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given .* is not writable")
            tensors |= {"safetensors": _safetensors, "PyTorch": _pytorch, "GGUF": _gguf}[container(file)](file)
    return tensors


def scale_name(weight: str) -> str:
    return weight.removesuffix("weight") + "scale"


def is_scale(name: str) -> bool:
    return name.rpartition(".")[2] == "scale"


def is_packed(tensor: Tensor) -> bool:
    return tensor.dtype == torch.uint8


def real_value(tensors: Mapping[str, Tensor], name: str, device: torch.device, dtype: torch.dtype) -> Tensor:
    """It travels as stored and is widened on the device."""
    stored, scale = tensors[name].to(device), tensors.get(scale_name(name))
    if is_packed(stored):
        return unpack(stored, dtype)
    return stored.to(dtype) if scale is None else stored.to(dtype, copy=True).mul_(scale.to(device))


def real_values(tensors: Mapping[str, Tensor], device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
    return {name: real_value(tensors, name, device, dtype) for name in tensors if not is_scale(name)}


def _safetensors(file: Path) -> dict[str, Tensor]:
    """Not the library's loader: its mapping is writable, which systems refuse for a file larger than their RAM."""
    with file.open("rb") as stream:
        memory = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
    start = 8 + int.from_bytes(memory[:8], "little")
    tensors = {}
    for name, entry in json.loads(memory[8:start]).items():
        if name != "__metadata__":
            (first, last), dtype = entry["data_offsets"], _SAFETENSORS[entry["dtype"]]
            count = (last - first) // dtype.itemsize
            flat = torch.frombuffer(memory, dtype=dtype, count=count, offset=start + first) if count else None
            tensors[name] = (torch.empty(0, dtype=dtype, device="cpu") if flat is None else flat).view(entry["shape"])
    return tensors


def _pytorch(file: Path) -> dict[str, Tensor]:
    tensors = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    return {name: tensor.detach() for name, tensor in tensors.items()}


def _gguf(file: Path) -> dict[str, Tensor]:
    from shared.weights.gguf_file import read_gguf

    tensors = {}
    for name, ((kind, shape), memory) in read_gguf(file).items():
        data = torch.from_numpy(memory)
        if kind in _GGUF:
            tensors[name] = data.view(_GGUF[kind]).view(shape)
        else:
            packed = data.view(shape[0] if len(shape) == 2 else 1, -1, PACKINGS[kind].bytes)
            tensors[name] = packed if len(shape) == 2 else unpack(packed, torch.float32).view(shape)
    return tensors
