"""What a checkpoint holds, read without loading it or importing torch."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from math import prod
from pathlib import Path
from typing import Any

from shared.errors import UserError
from shared.files import stamp
from shared.kernels.unpack.types import COMFY_PACKINGS, PACKINGS
from shared.memo import remembered
from shared.weights.containers import ITEM_BYTES, Header, UnreadableFile, read_container
from shared.weights.parts import Parts, can_be
from shared.weights.quantised_formats import find_parts

Shapes = dict[str, tuple[int, ...]]
_ALIGNMENT = 256  # bytes that a tensor may waste in its block, and the most that a marker takes


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError) as error:
        raise UserError(f'"{path}" cannot be read: {error}. Download the model again.') from error
    except OSError as error:
        raise UnreadableFile.of(path, error) from error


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
        whole.quantisation += shard.quantisation
    return whole


def read_shapes(path: Path, skip_extras: bool = False) -> Shapes:
    """The model's own tensors, however they are stored: no scales, no markers, and packed ones as if unpacked."""
    return {name: part.entry.shape for name, part in find_parts(path, read_header(path), skip_extras).items()}


@remembered
def packed_block_bytes(path: Path, linear_bytes: int) -> int | None:
    """The most that a block takes in memory, if some weights stay packed there. Others take `linear_bytes` each."""
    header, sizes, has_packed = read_header(path), Counter[str](), False
    for name, part in find_parts(path, header).items():
        if not (block := re.match(r"(.*\.)?(vace_)?blocks\.\d+\.", name)):
            continue
        shape = part.entry.shape
        if len(shape) != 2 or not name.endswith(".weight"):
            size = 4 * prod(shape)
        elif size := _packed_bytes(part, header):
            has_packed = True
        else:
            size = prod(shape) * linear_bytes + 4 * shape[0] + _ALIGNMENT * 2
        sizes[block[0]] += size + _ALIGNMENT
    return max(sizes.values()) if has_packed else None


def _packed_bytes(part: Parts, header: Header) -> int:
    """With its companions and markers; 0 if it is not packed."""
    kind, (rows, inputs) = part.entry
    if kind in PACKINGS:
        return rows * inputs // PACKINGS[kind].values * PACKINGS[kind].bytes + _ALIGNMENT
    if kind not in COMFY_PACKINGS:
        return 0
    size = prod(header.entries[part.data].shape) + part.rotation + 2 * _ALIGNMENT
    for leaf, name in part.companions.items():
        stored = header.entries[name]
        item_bytes = ITEM_BYTES[stored.type] if leaf == "group_scales" else 4
        size += item_bytes * (rows if leaf == "scale" else prod(stored.shape)) + _ALIGNMENT
    return size


def differences(found: Mapping[str, tuple[int, ...]], expected: Shapes) -> str:
    """Empty if there are none."""
    faults = {
        "missing": sorted(expected.keys() - found.keys()),
        "unknown": sorted(found.keys() - expected.keys()),
        "of the wrong shape": sorted(
            name for name in found if not can_be(found[name], expected.get(name, found[name]))
        ),
    }
    return "; ".join(f'{len(names)} {fault} (first: "{names[0]}")' for fault, names in faults.items() if names)


def identity(path: Path) -> str:
    """Changes whenever the checkpoint does, for the keys of caches."""
    return repr([entry for file in weight_files(path) for entry in stamp(file.resolve())])
