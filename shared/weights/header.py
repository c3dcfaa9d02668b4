"""What a checkpoint holds, read without loading it or importing torch."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from shared.errors import UserError

Shapes = dict[str, tuple[int, ...]]


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f'"{path}" cannot be read: {error}. Download the model again.') from error


def weight_files(path: Path) -> list[Path]:
    """The file itself, or a component folder's shards."""
    if not path.is_dir():
        return [path]
    # The shortest name is the default variant, where a folder also holds `.fp16.` files.
    if indexes := list(path.glob("*.safetensors.index.json")):
        index = read_json(min(indexes, key=lambda file: len(file.name)))
        return [path / name for name in sorted(set(index["weight_map"].values()))]
    if files := list(path.glob("*.safetensors")):
        return [min(files, key=lambda file: len(file.name))]
    raise UserError(f'"{path}" holds no .safetensors weights. Download the model again.')


def read_shapes(path: Path) -> Shapes:
    shapes: Shapes = {}
    for file in weight_files(path):
        try:
            with safe_open(file, framework="numpy") as tensors:
                names = tensors.keys()
                shapes |= {name: tuple(tensors.get_slice(name).get_shape()) for name in names}
        except (OSError, SafetensorError) as error:
            raise UserError(
                f'"{file}" is missing, cut short or not a safetensors file ({error}). Download it again.'
            ) from error
    return shapes


def identity(path: Path) -> str:
    """Changes whenever the checkpoint does, for the keys of caches."""
    return repr([(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in weight_files(path)])
