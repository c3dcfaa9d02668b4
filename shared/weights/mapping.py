"""Memory-maps a file's tensors as they are stored, so that only the bytes that are used get read.

The mapping is read-only: never write to one of these tensors.
"""

import mmap
import warnings
from pathlib import Path

import torch
from torch import Tensor

from shared.kernels.unpack.twin import unpack
from shared.kernels.unpack.types import PACKINGS
from shared.weights.containers import container, read_container, reading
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
            tensors |= _map_gguf(file) if container(file) == "GGUF" else _map_extents(file)
    return tensors


def _map_extents(file: Path) -> dict[str, Tensor]:
    """Maps a safetensors or PyTorch file, whose header says where each tensor's bytes lie."""
    header = read_container(file)
    with file.open("rb") as stream:
        memory = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
    tensors = {}
    for name, (kind, shape) in header.entries.items():
        start, stop, strides = header.extents[name]
        dtype = DTYPES[kind]
        if start == stop:
            tensors[name] = torch.empty(shape, dtype=dtype, device="cpu")
        else:
            flat = torch.frombuffer(memory, dtype=dtype, count=(stop - start) // dtype.itemsize, offset=start)
            tensors[name] = flat.view(shape) if strides is None else flat.as_strided(shape, strides)
    return tensors


def _map_gguf(file: Path) -> dict[str, Tensor]:
    """Maps a GGUF file. Packed matrices stay packed, as [rows, blocks, bytes]. Other packed tensors are unpacked."""
    from shared.weights.gguf_file import read_gguf  # the gguf library is slow to import

    tensors = {}
    for name, (kind, shape, memory) in read_gguf(file).items():
        data = torch.from_numpy(memory)
        if kind not in PACKINGS:
            tensors[name] = data.view(DTYPES[kind]).view(shape)
        elif len(shape) == 2:
            tensors[name] = data.view(shape[0], -1, PACKINGS[kind].bytes)
        else:
            one_row = data.view(1, -1, PACKINGS[kind].bytes)
            tensors[name] = unpack(one_row, torch.float32).view(shape)
    return tensors
