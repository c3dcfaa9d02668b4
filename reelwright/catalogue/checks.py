"""Checks, from configs and headers alone, that a model's parts are whole and fit together."""

from pathlib import Path

from models.wan.config import TransformerConfig
from models.wan.names import with_official_names
from models.wan.text_config import TextConfig
from models.wan.vae.config import WAN_2_2, VaeConfig
from reelwright.catalogue.definition import Conditioning, Definition
from shared.errors import UserError
from shared.weights.containers import UnreadableFile
from shared.weights.header import read_shapes

MASK_CHANNELS = 4


def conditionings(config: TransformerConfig) -> list[Conditioning]:
    """Those that a transformer's shapes allow, the likeliest first."""
    if config.in_channels == 2 * config.out_channels + MASK_CHANNELS and not config.vace_layers:
        return ["image"]
    if config.in_channels != config.out_channels or config.image_dim:
        return []
    if config.vace_layers:
        return ["vace"]
    return ["first_frame", "text"] if config.out_channels == WAN_2_2.z_dim else ["text", "first_frame"]


def stated_config(definition: Definition) -> TransformerConfig:
    """A transformer on this machine speaks for itself."""
    first, stated = definition.sources["transformer"][0], definition.transformer
    if not first.is_local:
        if stated is None:
            raise UserError(
                f'"{definition.name}" lacks "transformer", its dimensions. Name a "base" model that has them.'
            )
        return stated
    path = Path(str(first.path))
    return (
        stated if stated and path.is_file() and fits("transformer", stated, path) else TransformerConfig.from_path(path)
    )


def check_kind(id: str, definition: Definition, config: TransformerConfig) -> None:
    if definition.conditioning not in (kinds := conditionings(config)):
        made_for = f'is made for "{kinds[0]}"' if kinds else "is of no kind that Reelwright knows"
        raise UserError(
            f'{id} has conditioning "{definition.conditioning}", but its transformer {made_for}. Choose another base.'
        )
    if bool(config.image_dim) != ("image_encoder" in definition.sources):
        has = "takes" if config.image_dim else "takes no"
        raise UserError(f"The transformer of {id} {has} CLIP tokens, unlike its base. Choose another base.")


def fits(part: str, config: TransformerConfig, path: Path) -> bool:
    """A file that the system refuses to read may well fit, so that is an error and not a no."""
    try:
        check_part(part, path, config)
    except UnreadableFile:
        raise
    except UserError:
        return False
    return True


def check_part(part: str, path: Path, config: TransformerConfig) -> None:
    if part == "tokenizer":
        if not (path / "tokenizer.json").is_file():
            raise UserError(f'"{path}" lacks tokenizer.json. Download the model again.')
    elif part == "text_encoder":
        _require(part, path, f"has width {TextConfig.from_path(path).d_model}", f"has width {config.text_dim}")
    elif part == "vae":
        _require(
            part, path, f"takes {VaeConfig.from_path(path).z_dim} channels", f"takes {config.out_channels} channels"
        )
    elif part == "image_encoder":
        widths = [shape[0] for name, shape in read_shapes(path).items() if name.endswith("patch_embedding.weight")]
        _require(part, path, f"has width {widths[0]}" if widths else "is not CLIP", f"has width {config.image_dim}")
    elif with_official_names(read_shapes(path)) != config.shapes() and TransformerConfig.from_path(path) != config:
        raise UserError(f'{part} "{path}" has other shapes than the rest of the model. Use the file made for it.')


def _require(part: str, path: Path, found: str, needed: str) -> None:
    if found != needed:
        raise UserError(
            f'{part} "{path}" {found}, but the transformer needs one that {needed}. Use the one it came with.'
        )
