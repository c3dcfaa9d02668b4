"""Where a model's parts lie in a Diffusers folder, and in a folder laid out like the original repos."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from reelwright.catalogue.weight_sources import WeightSource
from shared.errors import UserError
from shared.files import is_dir

_DIFFUSERS = {
    "transformer": "transformer",
    "text_encoder": "text_encoder",
    "tokenizer": "tokenizer",
    "vae": "vae",
    "transformer_low": "transformer_2",
    "image_encoder": "image_encoder",
}
_ORIGINAL = {
    "transformer": "high_noise_model",
    "transformer_low": "low_noise_model",
    "text_encoder": "models_t5_umt5-xxl-enc-*",
    "tokenizer": "google/umt5-xxl",
    "vae": "Wan2.[12]_VAE.*",
    "image_encoder": "models_clip_*",
}


def find_parts(folder: Path) -> dict[str, Path]:
    """A Diffusers folder must be whole. Any other may hold just the transformer."""
    if (folder / "model_index.json").exists() or (folder / "transformer").is_dir():
        parts = {part: folder / name for part, name in _DIFFUSERS.items() if (folder / name).is_dir()}
        if missing := [f"{part}/" for part in list(_DIFFUSERS)[:4] if part not in parts]:
            raise UserError(
                f'"{folder}" is not a whole Diffusers folder: it lacks {", ".join(missing)}. '
                "Download the model again, or give the transformer alone."
            )
        return parts
    parts = {part: path for part, name in _ORIGINAL.items() if (path := min(folder.glob(name), default=None))}
    if ("transformer" in parts) != ("transformer_low" in parts):
        raise UserError(f'"{folder}" needs both high_noise_model/ and low_noise_model/. Download the model again.')
    if "transformer" not in parts and not any(folder.glob("diffusion_pytorch_model*")):
        raise UserError(
            f'"{folder}" is not a model\'s folder: it holds neither model_index.json nor diffusion_pytorch_model '
            "files. Give the folder that does, or a single transformer file."
        )
    return {"transformer": folder} | parts


def as_sources(parts: Mapping[str, Path]) -> dict[str, tuple[WeightSource, ...]]:
    return {part: (WeightSource(path=str(path)),) for part, path in parts.items()}


def folder_parts(folder: Path, fallbacks: Mapping[str, Any]) -> dict[str, Any]:
    """The folder's parts as sources, and from `fallbacks` those that it lacks."""
    if not is_dir(folder):
        raise UserError(f'"{folder}" is not a folder. Check its path.')
    return dict(fallbacks) | as_sources(find_parts(folder))
