"""Tells Animate 2's transformers from those of I2V, whose shapes they have, and the distilled one from the base model.

Most Animate 2 files show what they are by their tensors' names or their metadata. A GGUF copy has only its own name,
and nothing but a name ever tells the distilled model. Only headers are read.
"""

import re
from collections.abc import Iterable
from pathlib import Path

from models.wan.config import TransformerConfig
from shared.errors import UserError
from shared.weights.containers import Header
from shared.weights.header import read_header, read_json

BASE = "animate2"
DISTILLED = "animate2_distilled"
CONDITIONINGS = BASE, DISTILLED
EITHER = "animate2, base or distilled"  # what a file is, if its name does not say which
TITLES = {BASE: "Animate 2", DISTILLED: "distilled Animate 2", EITHER: "Animate 2"}

_OWN_TENSOR = re.compile(r"blocks\.0\.(block\.|self_attn\.to_q\.)")  # in the official naming, and in that of Diffusers
_COMFY_MODEL_TYPE = re.compile(r'"model_type"\s*:\s*"animate2"')
_NAMES_ANIMATE = re.compile(r"animate[\W_]?2(?![\d]|d\b|d_)")
_NAMES_DISTILLED = re.compile(r"distil|turbo")  # the usual GGUF copies say TURBO
_NAMES_BASE = re.compile(r"(?<![a-z])base(?![a-z])")
_NAMES_I2V = re.compile(r"i2v|image2video")
_NAMES_RELIGHTING = re.compile(r"animate.*relight")


def has_animate_shapes(config: TransformerConfig) -> bool:
    """Whether an image-to-video transformer takes the CLIP tokens of one image, as Animate 2 does."""
    return bool(config.image_dim) and not config.image_positions


def animate_kind(path: Path, config: TransformerConfig, header: Header | None = None) -> str | None:
    """`BASE`, `DISTILLED` or `EITHER` for an Animate 2 transformer, and None for any other."""
    if not has_animate_shapes(config):
        return None
    name = _telling_name(path)
    is_named = bool(_NAMES_ANIMATE.search(name))
    if not is_named and not _is_marked(header or read_header(path)):
        return None
    if _NAMES_DISTILLED.search(name):
        return DISTILLED
    return BASE if is_named or _NAMES_BASE.search(name) else EITHER


def require_known_kind(path: Path, config: TransformerConfig) -> str | None:
    """Like `animate_kind`, but raises `UserError` rather than guess between the base and the distilled model."""
    kind = animate_kind(path, config)
    if kind == EITHER:
        raise UserError(
            f'"{path}" is an Animate 2 model, but nothing in it tells the base model from the distilled one, and they '
            'run differently. Put "base" or "distilled" in its name, or write a definition whose "base" is one of them.'
        )
    return kind


def check_kind(path: Path, config: TransformerConfig, conditioning: str) -> None:
    """Raises `UserError` if the transformer's file contradicts the conditioning that it is to run with."""
    kind = animate_kind(path, config)
    if conditioning not in CONDITIONINGS:
        if kind:
            raise UserError(
                f'"{path}" is {TITLES[kind]}, which has the shapes of image-to-video but cannot run as that. '
                'Give the file itself as the model, or choose an Animate 2 model as the definition\'s "base".'
            )
    elif kind is None and _NAMES_I2V.search(_telling_name(path)):
        raise UserError(
            f'"{path}" is an image-to-video model by its name, which has the shapes of Animate 2 but cannot run as '
            'that. Use an Animate 2 file, or if this is one, put "animate2" in its name.'
        )
    elif kind in CONDITIONINGS and kind != conditioning:
        raise UserError(
            f'"{path}" is {TITLES[kind]} by its name, but the definition is for {TITLES[conditioning]}, which runs '
            'differently. Choose the other as its "base", or rename the file: only the distilled one says "distilled" '
            'or "turbo".'
        )


def check_lora_name(path: Path) -> None:
    """Raises `UserError` for the first Animate's relighting LoRA, whose shapes fit Animate 2."""
    if _NAMES_RELIGHTING.search(path.name.lower()):
        raise UserError(f'lora "{path.name}" is for the first Wan Animate by its name, not for Animate 2. Remove it.')


def has_own_names(tensors: Iterable[str]) -> bool:
    """Whether a transformer's tensors have one of the two namings that only Animate 2 has."""
    return any(map(_OWN_TENSOR.search, tensors))


def _is_marked(header: Header) -> bool:
    in_metadata = _COMFY_MODEL_TYPE.search(header.metadata.get("config", ""))
    return bool(in_metadata) or has_own_names(header.entries)


def _telling_name(path: Path) -> str:
    """A file's name in lower case. For the transformer of a Diffusers folder, that folder's and its pipeline's."""
    if path.name != "transformer":
        return path.name.lower()
    indexes = [read_json(file) for file in sorted(path.parent.glob("*model_index.json"))]
    pipelines = [str(index.get("_class_name")) for index in indexes if isinstance(index, dict)]
    return " ".join([path.absolute().parent.name, *pipelines]).lower()
