"""Checks that a Wan model's parts are whole and fit together. Only configs and headers are read."""

from collections.abc import Collection
from pathlib import Path

from models.wan.animate.files import CONDITIONINGS as ANIMATE
from models.wan.animate.files import has_animate_shapes
from models.wan.config import TransformerConfig
from models.wan.names import with_official_names
from models.wan.text_config import TextConfig
from models.wan.tokenizer_files import holds_vocabulary
from models.wan.vae.config import WAN_2_2
from models.wan.vae.headers import read_vae_config
from shared.errors import UserError
from shared.weights.header import Shapes, read_shapes

_MASK_CHANNELS = 4


def conditionings(config: TransformerConfig) -> list[str]:
    """The kinds of conditioning that a transformer's shapes allow, the likeliest first."""
    # An image-to-video model takes the noisy latents, a mask and the image's latents.
    if config.in_channels == 2 * config.out_channels + _MASK_CHANNELS and not config.vace_layers:
        return ["image", *ANIMATE] if has_animate_shapes(config) else ["image"]
    if config.in_channels != config.out_channels or config.image_dim:
        return []
    if config.vace_layers:
        return ["vace"]
    return ["first_frame", "text"] if config.out_channels == WAN_2_2.z_dim else ["text", "first_frame"]


def require_conditionings(path: Path, config: TransformerConfig) -> list[str]:
    """Like `conditionings`, but raises `UserError` if the transformer at that path allows none."""
    if possible := conditionings(config):
        return possible
    raise UserError(
        f'"{path}" takes {config.in_channels} channels and makes {config.out_channels}, which no Wan model '
        "that Reelwright knows does (Wan-Fun Control is not supported). Choose another model."
    )


def clip_width(shapes: Shapes) -> int | None:
    """The width of a CLIP vision tower, or None if these are the shapes of something else."""
    return next((shape[0] for name, shape in shapes.items() if name.endswith("patch_embedding.weight")), None)


def check_definition(id: str, conditioning: str, parts: Collection[str], config: TransformerConfig) -> None:
    """Raises `UserError` if a transformer of this config cannot have that conditioning, or those parts."""
    possible = conditionings(config)
    if conditioning not in possible:
        made_for = f'is made for "{possible[0]}"' if possible else "is of no kind that Reelwright knows"
        raise UserError(f'{id} has conditioning "{conditioning}", but its transformer {made_for}. Choose another base.')
    if bool(config.image_dim) != ("image_encoder" in parts):
        takes = "takes" if config.image_dim else "takes no"
        raise UserError(f"The transformer of {id} {takes} CLIP tokens, unlike its base. Choose another base.")


def check_part(part: str, path: Path, config: TransformerConfig) -> None:
    """Raises `UserError` unless the file or folder can serve as that part beside a transformer of this config."""
    if part == "tokenizer":
        if not (path / "tokenizer.json").is_file() and not holds_vocabulary(path):
            raise UserError(f'"{path}" lacks tokenizer.json. Download the model again.')
    elif part == "text_encoder":
        width = TextConfig.from_path(path).d_model
        _require(part, path, f"has width {width}", f"has width {config.text_dim}")
    elif part == "vae":
        channels = read_vae_config(path).z_dim
        _require(part, path, f"takes {channels} channels", f"takes {config.out_channels} channels")
    elif part == "image_encoder":
        clip = clip_width(read_shapes(path))
        found = f"has width {clip}" if clip else "is not CLIP"
        _require(part, path, found, f"has width {config.image_dim}")
    elif with_official_names(read_shapes(path)) != config.shapes() and TransformerConfig.from_path(path) != config:
        raise UserError(f'{part} "{path}" has other shapes than the rest of the model. Use the file made for it.')


def _require(part: str, path: Path, found: str, needed: str) -> None:
    if found != needed:
        raise UserError(
            f'{part} "{path}" {found}, but the transformer needs one that {needed}. Use the one it came with.'
        )
