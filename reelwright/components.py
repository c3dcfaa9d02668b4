"""Checks, from configs and headers alone, that a model's parts are whole and fit together."""

from pathlib import Path
from typing import Any

from models.wan.config import PATCH, TransformerConfig
from models.wan.files import WanFiles
from shared.errors import UserError
from shared.weights.header import read_json, read_shapes

_ONLY_TEXT_TO_VIDEO = "Reelwright runs only Wan 2.1 text-to-video models so far. Choose one of those."
_UMT5_LAYER = [
    *(f"0.SelfAttention.{name}" for name in ("q", "k", "v", "o", "relative_attention_bias")),
    *(f"1.DenseReluDense.{name}" for name in ("wi_0", "wi_1", "wo")),
    "0.layer_norm",
    "1.layer_norm",
]


def diffusers_files(folder: Path) -> WanFiles:
    if (folder / "transformer_2").is_dir():
        raise UserError(f'"{folder}" is a model with two experts (Wan 2.2 A14B). {_ONLY_TEXT_TO_VIDEO}')
    parts = {name: folder / name for name in ("transformer", "text_encoder", "tokenizer", "vae")}
    if missing := [f"{name}/" for name, path in parts.items() if not path.is_dir()]:
        raise UserError(
            f'"{folder}" is not a whole Diffusers folder: it lacks {", ".join(missing)}. '
            "Give the folder that holds model_index.json, or a single transformer file."
        )
    return WanFiles(**parts)


def require_text_to_video(path: Path, config: TransformerConfig) -> None:
    if config.vace_layers:
        raise UserError(f'"{path}" is a VACE model. {_ONLY_TEXT_TO_VIDEO}')
    if config.image_dim or config.in_channels != config.out_channels:
        raise UserError(f'"{path}" is an image-to-video model. {_ONLY_TEXT_TO_VIDEO}')
    if config.in_channels == 48:
        raise UserError(f'"{path}" is a Wan 2.2 TI2V model. {_ONLY_TEXT_TO_VIDEO}')


def check_components(files: WanFiles, config: TransformerConfig) -> None:
    _check_text_encoder(files.text_encoder, config)
    _check_vae(files.vae, config)
    _read_config(files.tokenizer / "tokenizer_config.json")
    if not any((files.tokenizer / name).is_file() for name in ("tokenizer.json", "spiece.model")):
        raise UserError(f'"{files.tokenizer}" lacks tokenizer.json. Download the model again.')


def size_and_frame_multiples(vae: Path) -> tuple[int, int]:
    halvings = _read_config(vae / "config.json").get("temperal_downsample", [False, True, True])  # Diffusers' spelling
    return PATCH * 2 ** len(halvings), 2 ** sum(halvings)


def _check_text_encoder(folder: Path, config: TransformerConfig) -> None:
    stated, shapes = _read_config(folder / "config.json"), read_shapes(folder)
    layers = range(stated.get("num_layers", 1))
    expected = [f"encoder.block.{layer}.layer.{name}.weight" for layer in layers for name in _UMT5_LAYER]
    embedding = "encoder.embed_tokens.weight" if "encoder.embed_tokens.weight" in shapes else "shared.weight"
    if missing := [name for name in (embedding, *expected, "encoder.final_layer_norm.weight") if name not in shapes]:
        raise UserError(f'"{folder}" is not a whole UMT5 encoder: it lacks "{missing[0]}". Download the model again.')
    if (width := shapes[embedding][-1]) != config.text_dim:
        raise UserError(
            f'The text encoder "{folder}" has width {width}, but the transformer takes {config.text_dim}. '
            "Use the text encoder that came with the transformer."
        )


def _check_vae(folder: Path, config: TransformerConfig) -> None:
    if _read_config(folder / "config.json").get("patch_size") not in (None, 1):
        raise UserError(f'"{folder}" is the VAE of Wan 2.2 TI2V. {_ONLY_TEXT_TO_VIDEO}')
    entry = read_shapes(folder).get("decoder.conv_in.weight", ())
    if len(entry) != 5:
        raise UserError(f'"{folder}" is not a Wan VAE in the Diffusers layout. Download the model again.')
    if entry[1] != config.out_channels:
        raise UserError(
            f'The VAE "{folder}" takes {entry[1]} channels, but the transformer makes {config.out_channels}. '
            "Use the VAE that came with the transformer."
        )


def _read_config(path: Path) -> dict[str, Any]:
    if not isinstance(config := read_json(path), dict):
        raise UserError(f'"{path}" is not a model config. Download the model again.')
    return config
