"""Checks, from configs and headers alone, that a model's parts are whole and fit together."""

from pathlib import Path

from models.family import Spec
from models.registry import FAMILIES
from models.wan.config import TransformerConfig
from models.wan.vae.config import WAN_2_2
from reelwright.catalogue.definition import Conditioning, Definition
from shared.errors import UserError
from shared.weights.containers import UnreadableFile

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
    spec = FAMILIES[definition.family].spec(stated, definition.conditioning)
    return (
        stated if stated and path.is_file() and fits(spec, "transformer", path) else TransformerConfig.from_path(path)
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


def fits(spec: Spec, part: str, path: Path) -> bool:
    """A file that the system refuses to read may well fit, so that is an error and not a no."""
    try:
        spec.check_part(part, path)
    except UnreadableFile:
        raise
    except UserError:
        return False
    return True
