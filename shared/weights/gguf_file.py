"""A GGUF file's tensors as memory-mapped bytes."""

import struct
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGUFReader, GGUFValueType

from shared.errors import UserError, how_to_install
from shared.kernels.unpack.types import PACKINGS
from shared.weights.containers import TensorInfo

_PLAIN = ("F32", "F16", "BF16")
_LONGEST_ARRAY = 64
_FIELDS_USED = "_get_field_parts", "gguf_scalar_to_np"  # by `_Reader`; the library does not promise them


class _Reader(GGUFReader):
    """Steps over long arrays, since the library takes many seconds to parse a text encoder's vocabulary."""

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type == GGUFValueType.ARRAY:
            memory = self.data.data
            item, count = struct.unpack_from("<IQ", memory, orig_offs)
            if count > _LONGEST_ARRAY:
                size = 12
                if item == GGUFValueType.STRING:
                    for _ in range(count):
                        size += 8 + struct.unpack_from("<Q", memory, orig_offs + size)[0]
                else:
                    size += count * np.dtype(self.gguf_scalar_to_np[item]).itemsize
                return size, [], [], []
        return super()._get_field_parts(orig_offs, raw_type)


def read_gguf(file: Path) -> dict[str, tuple[TensorInfo, np.ndarray]]:
    if missing := [name for name in _FIELDS_USED if not hasattr(GGUFReader, name)]:
        raise UserError(f"This version of gguf lacks GGUFReader.{missing[0]}. {how_to_install('gguf==0.19.0')}.")
    reader, tensors = _Reader(file, mode="r"), {}
    for tensor in reader.tensors:
        stated, kind = reader.get_field(f"comfy.gguf.orig_shape.{tensor.name}"), tensor.tensor_type.name
        shape = tuple(stated.contents() if stated else reversed(tensor.shape.tolist()))
        if kind not in _PLAIN and (kind not in PACKINGS or shape[-1] % PACKINGS[kind].values):
            raise UserError(
                f'"{file}" stores "{tensor.name}" {list(shape)} as {kind}, which Reelwright cannot unpack. '
                f"Use a file of one of these types: {', '.join(PACKINGS)}."
            )
        if np.prod(shape) != tensor.n_elements:
            raise ValueError(f'"{tensor.name}" does not have its stated shape')
        tensors[tensor.name] = TensorInfo(kind, shape), np.asarray(tensor.data).reshape(-1).view(np.uint8)
    return tensors
