"""Memory-maps a file's tensors as they are stored, so that only the bytes that are used get read.

The mapping is read-only: never write to one of these tensors.
"""

import mmap
import warnings
from pathlib import Path

import torch
from torch import Tensor

from shared.kernels.unpack.twin import unpack
from shared.kernels.unpack.types import PACKINGS, Packing
from shared.weights.containers import read_container, reading
from shared.weights.header import weight_files

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.uint8,  # exponents, which only the unpacking reads
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


def map_as_stored(path: Path) -> dict[str, Tensor]:
    """Maps every tensor of a file or a folder of shards, under the file's own names."""
    tensors: dict[str, Tensor] = {}
    for file in weight_files(path):
        with reading(file), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given .* is not writable")
            tensors |= _map_file(file)
    return tensors


def _map_file(file: Path) -> dict[str, Tensor]:
    """Maps one file, whose header says where each tensor's bytes lie."""
    header = read_container(file)
    with file.open("rb") as stream:
        memory = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
    tensors = {}
    for name, (kind, shape) in header.entries.items():
        start, stop, strides = header.extents[name]
        dtype = torch.uint8 if kind in PACKINGS else DTYPES[kind]
        if start == stop:
            tensors[name] = torch.empty(shape, dtype=dtype, device="cpu")
            continue
        flat = torch.frombuffer(memory, dtype=dtype, count=(stop - start) // dtype.itemsize, offset=start)
        if kind in PACKINGS:
            tensors[name] = _from_gguf_blocks(flat, PACKINGS[kind], shape)
        else:
            tensors[name] = flat.view(shape) if strides is None else flat.as_strided(shape, strides)
    return tensors


def _from_gguf_blocks(flat: Tensor, packing: Packing, shape: tuple[int, ...]) -> Tensor:
    """A packed matrix stays packed, as [rows, blocks, bytes]. Any other packed tensor is unpacked."""
    if len(shape) == 2:
        return flat.view(shape[0], -1, packing.bytes)
    return unpack(flat.view(1, -1, packing.bytes), torch.float32).view(shape)
