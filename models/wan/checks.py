"""Checks that a Wan model's parts are whole and fit together. Only configs and headers are read."""

from pathlib import Path

from models.wan.config import TransformerConfig
from models.wan.names import with_official_names
from models.wan.text_config import TextConfig
from models.wan.vae.config import VaeConfig
from shared.errors import UserError
from shared.weights.header import read_shapes


def check_part(part: str, path: Path, config: TransformerConfig) -> None:
    """Raises `UserError` unless the file or folder can serve as that part beside a transformer of this config."""
    if part == "tokenizer":
        if not (path / "tokenizer.json").is_file():
            raise UserError(f'"{path}" lacks tokenizer.json. Download the model again.')
    elif part == "text_encoder":
        width = TextConfig.from_path(path).d_model
        _require(part, path, f"has width {width}", f"has width {config.text_dim}")
    elif part == "vae":
        channels = VaeConfig.from_path(path).z_dim
        _require(part, path, f"takes {channels} channels", f"takes {config.out_channels} channels")
    elif part == "image_encoder":
        widths = [shape[0] for name, shape in read_shapes(path).items() if name.endswith("patch_embedding.weight")]
        found = f"has width {widths[0]}" if widths else "is not CLIP"
        _require(part, path, found, f"has width {config.image_dim}")
    elif with_official_names(read_shapes(path)) != config.shapes() and TransformerConfig.from_path(path) != config:
        raise UserError(f'{part} "{path}" has other shapes than the rest of the model. Use the file made for it.')


def _require(part: str, path: Path, found: str, needed: str) -> None:
    if found != needed:
        raise UserError(
            f'{part} "{path}" {found}, but the transformer needs one that {needed}. Use the one it came with.'
        )
