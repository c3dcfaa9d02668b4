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
    """Reads a JSON file that came with a model."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError) as error:
        raise UserError(f'"{path}" cannot be read: {error}. Download the model again.') from error
    except OSError as error:
        raise UnreadableFile.of(path, error) from error


def read_config(path: Path) -> dict[str, Any]:
    """The `config.json` in a component's folder. Empty if there is none, as for a single file."""
    file = path / "config.json"
    config = read_json(file) if file.is_file() else {}
    if not isinstance(config, dict):
        raise UserError(f'"{file}" is not a model config. Download the model again.')
    return config


def weight_files(path: Path) -> list[Path]:
    """The files that hold a checkpoint: the path itself, or the shards in a component's folder."""
    if not path.is_dir():
        return [path]
    # The shortest name is the default variant, where a folder also holds `.fp16.` files.
    if indexes := list(path.glob("*.safetensors.index.json")):
        file = min(indexes, key=lambda file: len(file.name))
        index = read_json(file)
        if not isinstance(index, dict) or not isinstance(index.get("weight_map"), dict):
            raise UserError(f'"{file}" lists no shards. Download the model again.')
        return [path / name for name in sorted(set(index["weight_map"].values()))]
    if files := list(path.glob("*.safetensors")):
        return [min(files, key=lambda file: len(file.name))]
    raise UserError(f'"{path}" holds no .safetensors weights. Download the model again.')


def read_header(path: Path) -> Header:
    """The tables of contents of all of a checkpoint's files, merged."""
    whole = Header()
    for shard in map(read_container, weight_files(path)):
        whole.entries |= shard.entries
        whole.metadata |= shard.metadata
        whole.notes |= shard.notes
        whole.quantisation += shard.quantisation
    return whole


def read_shapes(path: Path, skip_extras: bool = False) -> Shapes:
    """The shape of each of the model's tensors. Packed ones count as unpacked, and scales and markers are left out."""
    return {name: part.entry.shape for name, part in find_parts(path, read_header(path), skip_extras).items()}


@remembered
def packed_block_bytes(path: Path, linear_bytes: int, without: str = "") -> int | None:
    """The bytes of the largest block in memory, or None if the checkpoint has no packed weights.

    Packed matrices stay packed. The other matrices take `linear_bytes` for each value.
    Tensors with `without` in their names are not counted.
    """
    header = read_header(path)
    sizes = Counter[str]()  # by block
    has_packed = False
    for name, part in find_parts(path, header).items():
        block = re.match(r"(.*\.)?(vace_)?blocks\.\d+\.", name)
        if not block or (without and without in name):
            continue
        shape = part.entry.shape
        if len(shape) != 2 or not name.endswith(".weight"):
            size = 4 * prod(shape)  # fp32
        elif size := _packed_bytes(part, header):
            has_packed = True
        else:
            size = prod(shape) * linear_bytes + 4 * shape[0] + _ALIGNMENT * 2  # with its scales and a marker
        sizes[block[0]] += size + _ALIGNMENT
    return max(sizes.values()) if has_packed else None


def _packed_bytes(part: Parts, header: Header) -> int:
    """The bytes of a packed matrix with its companions and markers. 0 if it is not packed."""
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
    """Describes the tensors that are missing, unknown or misshapen. Empty if there are none."""
    in_both = found.keys() & expected.keys()
    names_by_problem = {
        "missing": expected.keys() - found.keys(),
        "unknown": found.keys() - expected.keys(),
        "of the wrong shape": {name for name in in_both if not can_be(found[name], expected[name])},
    }
    return "; ".join(
        f'{len(names)} {problem} (first: "{min(names)}")' for problem, names in names_by_problem.items() if names
    )


def identity(path: Path) -> str:
    """A cache key for a checkpoint, made of its files' paths, sizes and modification times."""
    return repr([entry for file in weight_files(path) for entry in stamp(file.resolve())])
