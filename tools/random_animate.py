"""Animate 2 with random weights: a tiny Diffusers folder, and its transformer under each of the three namings."""

import json
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
from diffusers import WanAnimate2Transformer3DModel
from diffusers.models.transformers.transformer_wan_animate_2 import MLPProj

from tools.random_model import TINY_CLIP, write_image_encoder, write_transformer

T = TypeVar("T")

TINY = {"dim": 32, "ffn_dim": 48, "text_dim": 32, "num_heads": 2, "num_layers": 11}  # the negative pass skips block 9
COMFY_METADATA = {"config": json.dumps({"transformer": {"model_type": "animate2"}})}


def empty_transformer(clip_width: int = 1280, **sizes: Any) -> Any:
    """diffusers' transformer on the meta device, by default with the real shapes."""
    with torch.device("meta"):
        transformer: Any = WanAnimate2Transformer3DModel(**sizes)
        transformer.img_emb = MLPProj(clip_width, transformer.config.dim)  # its config cannot state this width
    return transformer


def stream_arguments(latents: torch.Tensor, text: torch.Tensor, clip: torch.Tensor) -> dict[str, Any]:
    """One stream's inputs as diffusers' transformer takes them. `latents` include their conditioning channels."""
    return {
        "hidden_states": [latents[0, :16]],
        "condition_latents": [latents[0, 16:]],
        "encoder_hidden_states": [text],
        "encoder_hidden_states_image": clip,
        "seq_len": latents[0, 0].numel() // 4,
    }


def write_tiny_animate(folder: Path, base: Path, distilled: bool = False, **sizes: Any) -> None:
    """A whole model, with the text encoder and VAE of the tiny folder `base`."""
    transformer = empty_transformer(TINY_CLIP["hidden_size"], **TINY | sizes)
    write_transformer(folder / "transformer", transformer, torch.float32)
    write_image_encoder(folder / "image_encoder", **TINY_CLIP)
    for part in ("text_encoder", "tokenizer", "vae"):
        shutil.copytree(base / part, folder / part)
    pipeline = "WanAnimate2DistilledModularPipeline" if distilled else "WanAnimate2ModularPipeline"
    (folder / "modular_model_index.json").write_text(json.dumps({"_class_name": pipeline}), encoding="utf-8")


def as_official(i2v_tensors: Mapping[str, T]) -> dict[str, T]:
    """Tensors that have I2V's names, as ComfyUI's files do, under the names of Animate 2's official files."""
    return {re.sub(r"^(blocks\.\d+\.)", r"\1block.", name): tensor for name, tensor in i2v_tensors.items()}
