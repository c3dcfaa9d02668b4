"""The tables of contents of safetensors, PyTorch and GGUF files, read without torch.

The libraries' own readers map a file copy-on-write. Windows counts all of such a mapping against RAM and the page
file, and refuses a large one with error 1455. So the tables are parsed here, from ordinary reads.
"""

import json
import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from typing import IO, Any, BinaryIO, NamedTuple

from shared.errors import UserError

ITEM_BYTES = {
    **dict.fromkeys(["BOOL", "I8", "U8", "F8_E4M3", "F8_E5M2", "F8_E8M0"], 1),
    **dict.fromkeys(["I16", "F16", "BF16"], 2),
    **dict.fromkeys(["I32", "F32"], 4),
    **dict.fromkeys(["I64", "F64"], 8),
}
_LEGACY_MAGIC = b"\x80\x02\x8a\n"  # of what `torch.save` wrote before PyTorch 1.6, as many upscalers still are
_MAGIC = {b"GGUF": "GGUF", b"PK\x03\x04": "PyTorch", _LEGACY_MAGIC: "PyTorch"}
_WRAPPERS = ("params_ema", "params")  # the keys under which BasicSR saves an upscaler's weights, the better first
_STORAGES = {  # PyTorch's storage classes, and safetensors' name for each one's dtype
    "FloatStorage": "F32",
    "HalfStorage": "F16",
    "BFloat16Storage": "BF16",
    "DoubleStorage": "F64",
    "CharStorage": "I8",
    "ByteStorage": "U8",
    "IntStorage": "I32",
    "LongStorage": "I64",
    "BoolStorage": "BOOL",
}
_PARSE_ERRORS = (ValueError, LookupError, EOFError, TypeError, AttributeError, RecursionError, struct.error)
MOST_AXES = 8  # of a tensor
_LARGEST_HEADER = 100_000_000  # bytes: the format's own limit
_LARGEST_NOTE = 65_536  # bytes of a `.comfy_quant` tensor, which holds a line of JSON


class UnreadableFile(UserError):
    """The operating system refused to read a file, which may itself be intact."""

    @classmethod
    def of(cls, file: Path, error: OSError) -> "UnreadableFile":
        return cls(
            f'The system could not read "{file}": {error}. The file itself may be sound. Check its permissions and '
            "its drive, and close programs that hold it. If memory ran out, enlarge the page file."
        )


class TensorInfo(NamedTuple):
    """A tensor's type and shape."""

    type: str  # as safetensors or GGUF names it
    shape: tuple[int, ...]


class Extent(NamedTuple):
    """The bytes of a file that hold a tensor."""

    start: int
    stop: int
    strides: tuple[int, ...] | None = None  # if it may not be contiguous


@dataclass
class Header:
    """The table of contents of a file, or of all shards of a checkpoint."""

    entries: dict[str, TensorInfo] = field(default_factory=dict)
    metadata: dict[str, str] = field(default_factory=dict)
    notes: dict[str, bytes] = field(default_factory=dict)  # the JSON in ComfyUI's `.comfy_quant` tensors
    quantisation: list[str] = field(default_factory=list)  # the JSON in each shard's `_quantization_metadata`
    extents: dict[str, Extent] = field(default_factory=dict)  # only for a single file


def container(file: Path) -> str:
    """The file's format, by its first bytes: "safetensors", "PyTorch" or "GGUF"."""
    with file.open("rb") as stream:
        return _MAGIC.get(stream.read(4), "safetensors")


@contextmanager
def reading(file: Path) -> Iterator[None]:
    """Turns an error in reading `file` into a message that says whether it is missing, unreadable or damaged."""
    try:
        yield
    except UserError:
        raise
    except (FileNotFoundError, NotADirectoryError) as error:
        raise UserError(f'"{file}" is missing. Download it again.') from error
    except OSError as error:
        raise UnreadableFile.of(file, error) from error
    except (*_PARSE_ERRORS, zipfile.BadZipFile, pickle.UnpicklingError) as error:
        raise UserError(
            f'"{file}" is cut short or not a safetensors, PyTorch or GGUF file ({error}). Download it again.'
        ) from error


def read_container(file: Path) -> Header:
    """Reads one file's table of contents."""
    readers = {"safetensors": _read_safetensors, "PyTorch": _read_pytorch, "GGUF": _read_gguf}
    with reading(file):
        return readers[container(file)](file)


def is_whole(file: Path) -> bool:
    """Whether a weights file has all the bytes that its header promises."""
    try:
        read_container(file)
    except UnreadableFile:
        raise
    except UserError:
        return False
    return True


def _read_safetensors(file: Path) -> Header:
    """Parses a safetensors file, which is an 8-byte length, a JSON table of that length, and the tensors' bytes."""
    size = file.stat().st_size
    with file.open("rb") as stream:
        (length,) = struct.unpack("<Q", stream.read(8))
        if length > min(size - 8, _LARGEST_HEADER):
            raise ValueError("its header is incomplete")
        table = json.loads(stream.read(length))
        header = Header(metadata=dict(table.pop("__metadata__", None) or {}))
        for name, stated in sorted(table.items()):
            entry = TensorInfo(stated["dtype"], tuple(stated["shape"]))
            header.entries[name] = entry
            if entry.type not in ITEM_BYTES:
                raise UserError(f'"{file}" stores "{name}" as {entry.type}, which Reelwright does not read.')
            start, stop = (8 + length + offset for offset in stated["data_offsets"])
            if not _are_possible(entry.shape) or not _are_possible(stated["data_offsets"]):
                raise ValueError(f'"{name}" has an impossible shape or place')
            if stop > size or stop - start != prod(entry.shape) * ITEM_BYTES[entry.type]:
                raise ValueError(f'"{name}" is incomplete')
            header.extents[name] = Extent(start, stop)
            if name.endswith(".comfy_quant"):
                if stop - start > _LARGEST_NOTE:
                    raise ValueError(f'"{name}" is too long for a marker')
                stream.seek(start)
                header.notes[name] = stream.read(stop - start)
    if described := header.metadata.get("_quantization_metadata"):
        header.quantisation.append(described)
    return header


def _are_possible(numbers: Sequence[Any]) -> bool:
    """Whether these can be a tensor's axes or its offsets in a file."""
    return len(numbers) <= MOST_AXES and all(isinstance(number, int) and 0 <= number < 2**40 for number in numbers)


def _read_gguf(file: Path) -> Header:
    from shared.weights.gguf_file import read_gguf  # the gguf library is slow to import

    return read_gguf(file)


class _PickledTensor(NamedTuple):
    """What a PyTorch file's pickle says about one tensor."""

    type: str
    record: str  # the name of its storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def _read_pytorch(file: Path) -> Header:
    """Parses a `torch.save` file, which holds a pickled table and the bytes of each storage."""
    with file.open("rb") as stream:
        is_legacy = stream.read(4) == _LEGACY_MAGIC
        stream.seek(0)
        table, storages = (_read_legacy if is_legacy else _read_archive)(file, stream)
    header = Header()
    for name, tensor in table.items():
        header.entries[name] = TensorInfo(tensor.type, tensor.shape)
        header.extents[name] = _extent_in(storages[tensor.record], tensor)
    return header


class _TableUnpickler(pickle.Unpickler):
    """Gives a `_PickledTensor` for each tensor. It imports nothing, so no code that a file names can run."""

    def __init__(self, file: Path, stream: IO[bytes]) -> None:
        super().__init__(stream)
        self._file = file
        self.storage_types: dict[str, str] = {}  # by record

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in _STORAGES:
            return _STORAGES[name]
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda storage, offset, shape, strides, *rest: _PickledTensor(
                storage[1], storage[2], offset, tuple(shape), tuple(strides)
            )
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *rest: tensor
        raise UserError(f'"{self._file}" holds more than plain tensors ({module}.{name}). Use a safetensors version.')

    def persistent_load(self, storage: Any) -> Any:
        self.storage_types[storage[2]] = storage[1]
        return storage

    def load(self) -> Any:
        try:
            return super().load()
        except (MemoryError, OverflowError) as error:  # the unpickler allocates what a length states
            raise ValueError("its table states an impossible length") from error

    def load_table(self) -> dict[str, _PickledTensor]:
        table = self.load()
        if isinstance(table, dict):
            table = next((table[key] for key in _WRAPPERS if isinstance(table.get(key), dict)), table)
        if not isinstance(table, dict) or not all(isinstance(tensor, _PickledTensor) for tensor in table.values()):
            raise UserError(
                f'"{self._file}" is not a flat table of tensors. Use the weights alone, not a training checkpoint.'
            )
        return table


def _read_archive(file: Path, stream: BinaryIO) -> tuple[dict[str, _PickledTensor], dict[str, Extent]]:
    """The table and the storages of a zip archive, which has one member for each."""
    with zipfile.ZipFile(stream) as archive:
        folder = archive.namelist()[0].split("/")[0]
        with archive.open(f"{folder}/data.pkl") as pickled:
            table = _TableUnpickler(file, pickled).load_table()
        members = {tensor.record: archive.getinfo(f"{folder}/data/{tensor.record}") for tensor in table.values()}
    return table, {record: _extent_of_member(stream, member) for record, member in members.items()}


def _extent_of_member(stream: BinaryIO, member: zipfile.ZipInfo) -> Extent:
    if member.compress_type != zipfile.ZIP_STORED:
        raise ValueError("its tensors are compressed")
    # A member's bytes follow its local header: 30 bytes, which end in the lengths of two more fields.
    stream.seek(member.header_offset + 26)
    name_length, extra_length = struct.unpack("<HH", stream.read(4))
    start = member.header_offset + 30 + name_length + extra_length
    return Extent(start, start + member.file_size)


def _read_legacy(file: Path, stream: BinaryIO) -> tuple[dict[str, _PickledTensor], dict[str, Extent]]:
    """The table and the storages of the older format: five pickles, then each storage after its count of elements."""
    for _ in ("magic number", "version", "system"):
        _TableUnpickler(file, stream).load()
    unpickler = _TableUnpickler(file, stream)
    table = unpickler.load_table()
    size = file.stat().st_size
    storages = {}
    for record in _TableUnpickler(file, stream).load():
        (elements,) = struct.unpack("<Q", stream.read(8))
        start = stream.tell()
        stop = start + elements * ITEM_BYTES[unpickler.storage_types[record]]
        if stop > size:
            raise ValueError("a tensor is incomplete")
        storages[record] = Extent(start, stop)
        stream.seek(stop)
    return table, storages


def _extent_in(storage: Extent, tensor: _PickledTensor) -> Extent:
    """Where a tensor's bytes lie in the file."""
    last_element = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.strides, strict=True))
    elements = last_element + 1 if prod(tensor.shape) else 0
    start = tensor.offset * ITEM_BYTES[tensor.type]
    stop = start + elements * ITEM_BYTES[tensor.type]
    if min(tensor.offset, *tensor.strides, 0) < 0 or storage.start + stop > storage.stop:
        raise ValueError("a tensor lies outside its storage")
    return Extent(storage.start + start, storage.start + stop, tensor.strides)
