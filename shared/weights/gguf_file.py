"""A GGUF file's tensors as memory-mapped bytes."""

import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGUFReader, GGUFValueType

from shared.errors import UserError, how_to_install
from shared.kernels.unpack.types import PACKINGS

_UNPACKED_TYPES = ("F32", "F16", "BF16")
_LONGEST_ARRAY = 64  # longer arrays in the metadata are skipped
_FIELDS_USED = "_get_field_parts", "gguf_scalar_to_np"  # the private members of GGUFReader that `_Reader` needs


class GgufTensor(NamedTuple):
    """One tensor of a GGUF file."""

    type: str  # such as F16 or Q4_K
    shape: tuple[int, ...]  # when unpacked, in PyTorch's order
    data: np.ndarray  # flat uint8


class _Reader(GGUFReader):
    """A reader that skips long arrays, since the library takes many seconds to parse a text encoder's vocabulary."""

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type == GGUFValueType.ARRAY:
            memory = self.data.data
            item_type, count = struct.unpack_from("<IQ", memory, orig_offs)
            if count > _LONGEST_ARRAY:
                size = 12  # bytes of the type and the count
                if item_type == GGUFValueType.STRING:
                    for _ in range(count):
                        size += 8 + struct.unpack_from("<Q", memory, orig_offs + size)[0]
                else:
                    size += count * np.dtype(self.gguf_scalar_to_np[item_type]).itemsize
                return size, [], [], []
        return super()._get_field_parts(orig_offs, raw_type)


def read_gguf(file: Path) -> dict[str, GgufTensor]:
    """Maps every tensor of the file. A type that cannot be unpacked is refused."""
    if missing := [name for name in _FIELDS_USED if not hasattr(GGUFReader, name)]:
        raise UserError(f"This version of gguf lacks GGUFReader.{missing[0]}. {how_to_install('gguf==0.19.0')}.")
    reader = _Reader(file, mode="r")
    tensors = {}
    for tensor in reader.tensors:
        kind = tensor.tensor_type.name
        # GGUF lists the axes in reverse. Files made for ComfyUI reshape some tensors, and record the true shape.
        true_shape = reader.get_field(f"comfy.gguf.orig_shape.{tensor.name}")
        shape = tuple(true_shape.contents() if true_shape else reversed(tensor.shape.tolist()))
        if kind not in _UNPACKED_TYPES and (kind not in PACKINGS or shape[-1] % PACKINGS[kind].values):
            raise UserError(
                f'"{file}" stores "{tensor.name}" {list(shape)} as {kind}, which Reelwright cannot unpack. '
                f"Use a file of one of these types: {', '.join(PACKINGS)}."
            )
        if np.prod(shape) != tensor.n_elements:
            raise ValueError(f'"{tensor.name}" does not have its stated shape')
        tensors[tensor.name] = GgufTensor(kind, shape, np.asarray(tensor.data).reshape(-1).view(np.uint8))
    return tensors
