"""What a checkpoint holds, read without loading it or importing torch."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from math import prod
from pathlib import Path
from typing import Any

from shared.errors import UserError
from shared.kernels.unpack.types import PACKINGS
from shared.memo import remembered
from shared.weights.containers import Header, read_container
from shared.weights.layouts import find_parts

Shapes = dict[str, tuple[int, ...]]


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f'"{path}" cannot be read: {error}. Download the model again.') from error


def read_config(path: Path) -> dict[str, Any]:
    """A component folder's config. A single file has none."""
    file = path / "config.json"
    if not isinstance(config := read_json(file) if file.is_file() else {}, dict):
        raise UserError(f'"{file}" is not a model config. Download the model again.')
    return config


def weight_files(path: Path) -> list[Path]:
    """The file itself, or a component folder's shards."""
    if not path.is_dir():
        return [path]
    # The shortest name is the default variant, where a folder also holds `.fp16.` files.
    if indexes := list(path.glob("*.safetensors.index.json")):
        file = min(indexes, key=lambda file: len(file.name))
        if not isinstance(index := read_json(file), dict) or not isinstance(index.get("weight_map"), dict):
            raise UserError(f'"{file}" lists no shards. Download the model again.')
        return [path / name for name in sorted(set(index["weight_map"].values()))]
    if files := list(path.glob("*.safetensors")):
        return [min(files, key=lambda file: len(file.name))]
    raise UserError(f'"{path}" holds no .safetensors weights. Download the model again.')


def read_header(path: Path) -> Header:
    whole = Header()
    for shard in map(read_container, weight_files(path)):
        whole.entries |= shard.entries
        whole.metadata |= shard.metadata
        whole.notes |= shard.notes
    return whole


def read_shapes(path: Path) -> Shapes:
    """The model's own tensors, however they are stored: no scales, no markers, and GGUF as if unpacked."""
    return {name: part.entry.shape for name, part in find_parts(path, read_header(path)).items()}


@remembered
def packed_block_bytes(path: Path) -> int | None:
    """The most that a block takes in memory, if the file's weights stay packed there."""
    sizes, packed = Counter[str](), set()
    for name, (kind, shape) in read_header(path).entries.items():
        block = re.sub(r"(\.\d+)\..*", r"\1", name)
        if packing := PACKINGS.get(kind):
            packed.add(block)
        sizes[block] += 512 + (prod(shape) // packing.values * packing.bytes if packing else 4 * prod(shape))
    return max((sizes[block] for block in packed), default=None)


def differences(found: Mapping[str, tuple[int, ...]], expected: Shapes) -> str:
    """Empty if there are none."""
    faults = {
        "missing": sorted(expected.keys() - found.keys()),
        "unknown": sorted(found.keys() - expected.keys()),
        "of the wrong shape": sorted(name for name in found if found[name] != expected.get(name, found[name])),
    }
    return "; ".join(f'{len(names)} {fault} (first: "{names[0]}")' for fault, names in faults.items() if names)


def identity(path: Path) -> str:
    """Changes whenever the checkpoint does, for the keys of caches."""
    return repr([(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in weight_files(path)])
