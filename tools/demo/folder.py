"""Writes the parts of a Diffusers Wan folder, with fp16 weights."""

import json
import tarfile
from pathlib import Path
from typing import Any

import diffusers
from diffusers import AutoencoderKLWan, UniPCMultistepScheduler, WanTransformer3DModel
from safetensors.torch import save_file
from tokenizers import Tokenizer
from torch import Tensor
from transformers import UMT5EncoderModel

from tools.demo.text import END, PAD, TEXT_ROWS, UNKNOWN

WEIGHTS_NAME = "diffusion_pytorch_model.safetensors"
MAX_BYTES = 14_000_000


def save_model(model: AutoencoderKLWan | WanTransformer3DModel, folder: Path) -> None:
    model.save_config(folder)
    _save_weights(model.state_dict(), folder / WEIGHTS_NAME)


def save_text(tokenizer: Tokenizer, encoder: UMT5EncoderModel, root: Path) -> None:
    encoder.config.save_pretrained(root / "text_encoder")
    weights = encoder.state_dict()
    del weights["encoder.embed_tokens.weight"]  # Wan's own files hold it only as shared.weight
    _save_weights(weights, root / "text_encoder" / "model.safetensors")
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": TEXT_ROWS,
        "model_input_names": ["input_ids", "attention_mask"],
        "pad_token": PAD,
        "eos_token": END,
        "unk_token": UNKNOWN,
    }
    _save_json(settings, root / "tokenizer" / "tokenizer_config.json")
    tokenizer.save(str(root / "tokenizer" / "tokenizer.json"))


def save_pipeline(root: Path, shift: float) -> None:
    scheduler = UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=shift)
    scheduler.save_config(root / "scheduler")
    index = {
        "_class_name": "WanPipeline",
        "_diffusers_version": diffusers.__version__,
        "boundary_ratio": None,
        "expand_timesteps": True,
        "scheduler": ["diffusers", "UniPCMultistepScheduler"],
        "text_encoder": ["transformers", "UMT5EncoderModel"],
        "tokenizer": ["transformers", "PreTrainedTokenizerFast"],
        "transformer": ["diffusers", "WanTransformer3DModel"],
        "transformer_2": [None, None],
        "vae": ["diffusers", "AutoencoderKLWan"],
    }
    _save_json(index, root / "model_index.json")


def total_bytes(root: Path) -> int:
    return sum(path.stat().st_size for path in root.rglob("*") if path.is_file())


def pack(root: Path, archive: Path) -> None:
    with tarfile.open(archive, "w") as tar:
        tar.add(root, arcname=root.name)


def _save_weights(weights: dict[str, Tensor], path: Path) -> None:
    halves = {name: weight.half().cpu().contiguous() for name, weight in weights.items()}
    save_file(halves, path, metadata={"format": "pt"})


def _save_json(content: dict[str, Any], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
