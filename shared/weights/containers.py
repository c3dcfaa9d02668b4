"""The tables of contents of safetensors, PyTorch and GGUF files, read without torch."""

import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from shared.errors import UserError

_MAGIC = {b"GGUF": "GGUF", b"PK\x03\x04": "PyTorch"}
_STORAGES = {"FloatStorage": "F32", "HalfStorage": "F16", "BFloat16Storage": "BF16", "DoubleStorage": "F64"}
_STORAGES |= {"CharStorage": "I8", "ByteStorage": "U8", "IntStorage": "I32", "LongStorage": "I64"}
_DAMAGE = (OSError, ValueError, LookupError, EOFError, TypeError, AttributeError, struct.error)


class Entry(NamedTuple):
    type: str  # as safetensors or GGUF names it
    shape: tuple[int, ...]


@dataclass
class Header:
    entries: dict[str, Entry] = field(default_factory=dict)
    metadata: dict[str, str] = field(default_factory=dict)
    notes: dict[str, bytes] = field(default_factory=dict)  # tensors that hold a layer's description


def container(file: Path) -> str:
    with file.open("rb") as stream:
        return _MAGIC.get(stream.read(4), "safetensors")


@contextmanager
def reading(file: Path) -> Iterator[None]:
    try:
        yield
    except (*_DAMAGE, SafetensorError, zipfile.BadZipFile, pickle.UnpicklingError) as error:
        raise UserError(
            f'"{file}" is missing, cut short or not a safetensors, PyTorch or GGUF file ({error}). Download it again.'
        ) from error


def read_container(file: Path) -> Header:
    with reading(file):
        return {"safetensors": _safetensors, "PyTorch": _pytorch, "GGUF": _gguf}[container(file)](file)


def _safetensors(file: Path) -> Header:
    with safe_open(file, framework="numpy") as tensors:
        names = tensors.keys()
        slices = {name: tensors.get_slice(name) for name in names}
        return Header(
            {name: Entry(part.get_dtype(), tuple(part.get_shape())) for name, part in slices.items()},
            tensors.metadata() or {},
            {name: tensors.get_tensor(name).tobytes() for name in names if name.endswith(".comfy_quant")},
        )


def _gguf(file: Path) -> Header:
    from shared.weights.gguf_file import read_gguf

    return Header({name: entry for name, (entry, _) in read_gguf(file).items()})


def _pytorch(file: Path) -> Header:
    class Shapes(pickle.Unpickler):
        """Gives an `Entry` for each tensor. It imports nothing, so no code that a file names can run."""

        def find_class(self, module: str, name: str) -> Any:
            if module == "torch" and name in _STORAGES:
                return _STORAGES[name]
            if (module, name) == ("collections", "OrderedDict"):
                return OrderedDict
            if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
                return lambda storage, offset, shape, *rest: Entry(storage, tuple(shape))
            if (module, name) == ("torch._utils", "_rebuild_parameter"):
                return lambda entry, *rest: entry
            raise UserError(f'"{file}" holds more than plain tensors ({module}.{name}). Use a safetensors version.')

        def persistent_load(self, storage: Any) -> Any:
            return storage[1]

    with zipfile.ZipFile(file) as archive:
        folder = archive.namelist()[0].split("/")[0]
        with archive.open(f"{folder}/data.pkl") as stream:
            entries = Shapes(stream).load()
    if not isinstance(entries, dict) or not all(isinstance(entry, Entry) for entry in entries.values()):
        raise UserError(f'"{file}" is not a flat table of tensors. Use the weights alone, not a training checkpoint.')
    return Header(dict(entries))
