"""A GGUF file's table of contents: its metadata, then each tensor's name, shape, type and place.

The gguf library's reader believes every count and length that a file states, so a damaged header can keep it busy
for minutes. Here each is checked against a limit before it is used.
"""

import os
import struct
from collections.abc import Collection
from math import prod
from pathlib import Path
from typing import Any, BinaryIO

from gguf import GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from shared.errors import UserError
from shared.kernels.unpack.types import PACKINGS
from shared.weights.containers import ITEM_BYTES, MOST_AXES, Extent, Header, TensorInfo, reading
from shared.weights.parts import GgufShape

MOST_ENTRIES = 20_000  # tensors, and likewise metadata keys. The largest Wan model has about 1,300 tensors
MOST_ITEMS = 600_000  # in an array, and strings in all arrays. UMT5's vocabulary has about 256,000
LONGEST_NAME = 65_535  # bytes: the format's own limit

_UNPACKED_TYPES = ("F32", "F16", "BF16")
_NUMBERS = {  # the `struct` code of each type of number in the metadata
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}


class _Fields:
    """Reads the fields of a GGUF header in order."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self.file_size = os.fstat(stream.fileno()).st_size
        self._strings_left = MOST_ITEMS

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        layout = f"<{count}{code}"
        return struct.unpack(layout, self._stream.read(struct.calcsize(layout)))

    def count(self, of: str, limit: int, layout: str = "<Q") -> int:
        """A stated count or length."""
        (count,) = struct.unpack(layout, self._stream.read(struct.calcsize(layout)))
        if count > limit:
            raise ValueError(f"its header states {count:,} {of}, and at most {limit:,} are possible")
        return int(count)

    def name(self) -> str:
        return self._stream.read(self.count("bytes in a name", LONGEST_NAME)).decode()

    def start(self, wanted: Collection[str] = ()) -> tuple[int, dict[str, tuple[Any, ...]]]:
        """Reads up to the list of tensors. Returns their count and the metadata, whose values are all tuples.

        Text and long arrays are skipped and come out empty, unless their key is `wanted`.
        """
        _, version = self.numbers("I", 2)
        if version not in (2, 3):
            raise ValueError(f"it states GGUF version {version}")
        tensor_count = self.count("tensors", MOST_ENTRIES)
        metadata = {}
        for _ in range(self.count("metadata keys", MOST_ENTRIES)):
            key = self.name()
            metadata[key] = self._value(key in wanted)
        return tensor_count, metadata

    def _value(self, is_wanted: bool) -> tuple[Any, ...]:
        (kind,) = self.numbers("I")
        count = 1
        if kind == GGUFValueType.ARRAY:
            (kind,) = self.numbers("I")
            count = self.count("items in an array", MOST_ITEMS)
        if kind == GGUFValueType.STRING:
            return self._strings(count, is_wanted)
        if kind not in _NUMBERS:
            raise ValueError(f"its metadata has a value of the unknown type {kind}")
        if is_wanted or count <= MOST_AXES:
            return self.numbers(_NUMBERS[kind], count)
        self._stream.seek(count * struct.calcsize(_NUMBERS[kind]), os.SEEK_CUR)
        return ()

    def _strings(self, count: int, is_wanted: bool) -> tuple[str, ...]:
        self._strings_left -= count
        if self._strings_left < 0:
            raise ValueError(f"its header states more than {MOST_ITEMS:,} strings")
        if is_wanted:
            return tuple(self.name() for _ in range(count))
        for _ in range(count):
            self._stream.seek(self.count("bytes in a string", self.file_size), os.SEEK_CUR)
        return ()


def read_gguf_vocabulary(file: Path) -> list[tuple[str, float]]:
    """The pieces of a text encoder's tokenizer, each with its score. Empty if the file lacks either."""
    keys = "tokenizer.ggml.tokens", "tokenizer.ggml.scores"
    with reading(file), file.open("rb") as stream:
        _, metadata = _Fields(stream).start(wanted=keys)
        pieces, scores = (metadata.get(key) for key in keys)
        return list(zip(pieces, scores, strict=True)) if pieces and scores else []


def read_gguf(file: Path) -> Header:
    """Parses a GGUF file. Its shapes are those of the unpacked tensors. A type that cannot be unpacked is refused."""
    with file.open("rb") as stream:
        fields = _Fields(stream)
        tensor_count, metadata = fields.start()
        listed = []
        for _ in range(tensor_count):
            name = fields.name()
            axes = fields.numbers("Q", fields.count("axes in a tensor", MOST_AXES, "<I"))
            (type_number,) = fields.numbers("I")
            (offset,) = fields.numbers("Q")
            listed.append((name, axes, GGMLQuantizationType(type_number).name, offset))
        header_end = stream.tell()

    (alignment,) = metadata.get("general.alignment", (GGUF_DEFAULT_ALIGNMENT,))
    if not isinstance(alignment, int) or alignment < 1:
        raise ValueError(f"it states an alignment of {alignment}")
    data_start = header_end + -header_end % alignment

    header = Header()
    for name, axes, kind, offset in listed:
        # Files made for ComfyUI reshape some tensors, and record the true shape.
        shape = _shape(name, axes, metadata.get(f"comfy.gguf.orig_shape.{name}"))
        start = data_start + offset
        stop = start + _stored_bytes(file, name, kind, shape)
        if stop > fields.file_size or name in header.entries:
            raise ValueError(f'"{name}" is incomplete or listed twice')
        header.entries[name] = TensorInfo(kind, shape)
        header.extents[name] = Extent(start, stop)
    return header


def _shape(name: str, axes: tuple[int, ...], recorded: tuple[Any, ...] | None) -> GgufShape:
    """A tensor's shape in PyTorch's order, without the leading axes of one that only some converters write."""
    shape = recorded or axes[::-1] or (1,)  # GGUF lists the axes in reverse
    if prod(shape) != prod(axes) or not all(isinstance(length, int) and length > 0 for length in shape):
        raise ValueError(f'"{name}" has an impossible shape')
    while len(shape) > 1 and shape[0] == 1:
        shape = shape[1:]
    return GgufShape(shape)


def _stored_bytes(file: Path, name: str, kind: str, shape: tuple[int, ...]) -> int:
    if kind in _UNPACKED_TYPES:
        return prod(shape) * ITEM_BYTES[kind]
    if kind not in PACKINGS or shape[-1] % PACKINGS[kind].values:
        raise UserError(
            f'"{file}" stores "{name}" {list(shape)} as {kind}, which Reelwright cannot unpack. '
            f"Use a file of one of these types: {', '.join(PACKINGS)}."
        )
    return prod(shape) // PACKINGS[kind].values * PACKINGS[kind].bytes
