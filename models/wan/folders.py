"""Finds a Wan model's parts in a Diffusers folder, or in a folder laid out like the original repos."""

from pathlib import Path

from shared.errors import UserError

# By part: its subfolder in a Diffusers folder.
_DIFFUSERS = {
    "transformer": "transformer",
    "text_encoder": "text_encoder",
    "tokenizer": "tokenizer",
    "vae": "vae",
    "transformer_low": "transformer_2",
    "image_encoder": "image_encoder",
}
# By part: a glob pattern for its file or subfolder in the original repos.
_ORIGINAL = {
    "transformer": "high_noise_model",
    "transformer_low": "low_noise_model",
    "text_encoder": "models_t5_umt5-xxl-enc-*",
    "tokenizer": "google/umt5-xxl",
    "vae": "Wan2.[12]_VAE.*",
    "image_encoder": "models_clip_*",
}
REQUIRED_PARTS = ("transformer", "text_encoder", "tokenizer", "vae")


def find_parts(folder: Path) -> dict[str, Path]:
    """The path of each part that the folder holds. A Diffusers folder must be whole; another needs a transformer."""
    if (folder / "model_index.json").exists() or (folder / "transformer").is_dir():
        return _diffusers_parts(folder)
    return _original_parts(folder)


def _diffusers_parts(folder: Path) -> dict[str, Path]:
    parts = {part: folder / name for part, name in _DIFFUSERS.items() if (folder / name).is_dir()}
    if missing := [f"{part}/" for part in REQUIRED_PARTS if part not in parts]:
        raise UserError(
            f'"{folder}" is not a whole Diffusers folder: it lacks {", ".join(missing)}. '
            "Download the model again, or give the transformer alone."
        )
    return parts


def _original_parts(folder: Path) -> dict[str, Path]:
    parts = {}
    for part, pattern in _ORIGINAL.items():
        if matches := list(folder.glob(pattern)):
            parts[part] = min(matches)
    if ("transformer" in parts) != ("transformer_low" in parts):
        raise UserError(f'"{folder}" needs both high_noise_model/ and low_noise_model/. Download the model again.')
    if "transformer" not in parts and not any(folder.glob("diffusion_pytorch_model*")):
        raise UserError(
            f'"{folder}" is not a model\'s folder: it holds neither model_index.json nor diffusion_pytorch_model '
            "files. Give the folder that does, or a single transformer file."
        )
    # A model with one expert keeps its transformer's files at the top of the folder.
    return {"transformer": folder} | parts
