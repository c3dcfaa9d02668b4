"""Diffusers folders with random weights, for tests (tiny) and benchmarks (the real shapes)."""

import json
import shutil
from collections.abc import Mapping, Sequence
from math import prod
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKLWan, WanTransformer3DModel, WanVACETransformer3DModel
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from torch import Tensor
from transformers import CLIPVisionConfig, CLIPVisionModel, PreTrainedTokenizerFast, UMT5Config, UMT5EncoderModel

WORDS = "a cat dog walks runs on the grass beach red blue circle moving left blurry"
SHARD_BYTES = 2**31
TINY = {"num_attention_heads": 2, "attention_head_dim": 32, "text_dim": 32, "ffn_dim": 96, "num_layers": 2}
TINY_CLIP = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 16}
_WITH_CLIP = {"in_channels": 36, "image_dim": 32, "added_kv_proj_dim": 64}
# By variant: how its transformer differs, and what its index says.
VARIANTS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "i2v": (_WITH_CLIP, {"_class_name": "WanImageToVideoPipeline"}),
    "flf2v": (_WITH_CLIP | {"pos_embed_seq_len": 514}, {"_class_name": "WanImageToVideoPipeline"}),
    "t2v-experts": ({}, {"boundary_ratio": 0.875}),
    "i2v-experts": ({"in_channels": 36}, {"_class_name": "WanImageToVideoPipeline", "boundary_ratio": 0.9}),
    "ti2v": ({"in_channels": 48, "out_channels": 48}, {"expand_timesteps": True}),
    "vace": ({"vace_layers": [0, 1]}, {"_class_name": "WanVACEPipeline"}),
    "vace-experts": ({"vace_layers": [0, 1]}, {"_class_name": "WanVACEPipeline", "boundary_ratio": 0.875}),
}


def random_tensor(name: str, shape: Sequence[int], dtype: torch.dtype, device: str = "cpu") -> Tensor:
    """Random values for the parameter `name`, scaled so that activations stay near 1.

    Biases, norm weights and tables are random too, since zeros or ones would hide bugs.
    """
    values = torch.randn(tuple(shape), device=device)
    if len(shape) == 1 and name.endswith("weight"):
        return (1 + 0.1 * values).to(dtype)
    if name == "shared.weight" or "relative_attention_bias" in name:
        return values.to(dtype)
    if len(shape) == 1 or not name.endswith("weight"):
        return (0.1 * values).to(dtype)
    gain = 0.125 if name.endswith("SelfAttention.q.weight") else 1.0  # T5 does not scale its logits
    return values.mul_(gain * prod(shape[1:]) ** -0.5).to(dtype)


def write_component(
    folder: Path,
    stem: str,
    config: Mapping[str, Any],
    shapes: Mapping[str, Sequence[int]],
    dtype: torch.dtype,
    device: str,
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    shards: dict[int, list[str]] = {}
    size = 0
    for name, shape in shapes.items():
        shards.setdefault(size // SHARD_BYTES, []).append(name)
        size += prod(shape) * dtype.itemsize
    weight_map = {}
    for number, names in enumerate(shards.values(), start=1):
        file = f"{stem}-{number:05}-of-{len(shards):05}.safetensors"
        tensors = {name: random_tensor(name, shapes[name], dtype, device) for name in names}
        save_file(tensors, folder / file, {"format": "pt"})
        weight_map |= dict.fromkeys(names, file)
    index = {"metadata": {"total_size": size}, "weight_map": weight_map}
    (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index), encoding="utf-8")


def write_transformer(folder: Path, model: Any, dtype: torch.dtype, device: str = "cpu") -> None:
    """Writes random weights in the shapes of `model`, a diffusers transformer that may be on the meta device."""
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    write_component(folder, "diffusion_pytorch_model", json.loads(model.to_json_string()), shapes, dtype, device)


def write_text_encoder(folder: Path, dtype: torch.dtype, device: str = "cpu", **sizes: Any) -> None:
    config = UMT5Config(**sizes)
    with torch.device("meta"):
        tensors = UMT5EncoderModel(config).state_dict()
    shapes = {name: tensor.shape for name, tensor in tensors.items() if "embed_tokens" not in name}
    write_component(folder, "model", config.to_dict(), shapes, dtype, device)


def write_tokenizer(folder: Path) -> None:
    vocabulary = {word: index for index, word in enumerate(["<pad>", "</s>", "<unk>", *WORDS.split()])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    special = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)


def write_vae(folder: Path, **sizes: Any) -> None:
    channels = sizes.get("z_dim", 16)
    statistics = {"latents_mean": torch.randn(channels).tolist(), "latents_std": (1 + torch.rand(channels)).tolist()}
    vae: Any = AutoencoderKLWan(**statistics | sizes)
    for name, parameter in vae.named_parameters():
        if name.endswith("gamma"):
            parameter.data += 0.1 * torch.randn_like(parameter)
    vae.save_pretrained(folder)


def write_image_encoder(folder: Path, **sizes: Any) -> None:
    """Writes a random CLIP vision encoder. Its keys have the `vision_model.` prefix, as in the published files."""
    config = CLIPVisionConfig(patch_size=14, hidden_act="gelu", **sizes)
    tensors = CLIPVisionModel(config).state_dict()
    shapes = {f"vision_model.{name.removeprefix('vision_model.')}": tensor.shape for name, tensor in tensors.items()}
    write_component(folder, "model", config.to_dict(), shapes, torch.float32, "cpu")


def write_tiny_t2v(folder: Path, **changes: Any) -> None:
    """A whole text-to-video model. `changes` go to the transformer's config."""
    with torch.device("meta"):
        transformer = WanTransformer3DModel(**TINY | {"attention_head_dim": 64, "num_layers": 4} | changes)
    write_transformer(folder / "transformer", transformer, torch.float32)
    sizes = {"vocab_size": 32, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
    write_text_encoder(folder / "text_encoder", torch.float32, **sizes)
    write_tokenizer(folder / "tokenizer")
    write_vae(folder / "vae", base_dim=8, num_res_blocks=1)
    write_index(folder)


def write_tiny_variant(folder: Path, variant: str, base: Path, **sizes: Any) -> None:
    """One of `VARIANTS`, with the text encoder and, where it suits, the VAE of the tiny folder `base`."""
    changes, index = VARIANTS[variant]
    model = WanVACETransformer3DModel if "vace_layers" in changes else WanTransformer3DModel
    experts = ["transformer", "transformer_2"] if "boundary_ratio" in index else ["transformer"]
    for expert in experts:
        with torch.device("meta"):
            transformer = model(**TINY | changes | sizes)
        write_transformer(folder / expert, transformer, torch.float32)
    index = index | {expert: ["diffusers", model.__name__] for expert in experts}
    for part in ("text_encoder", "tokenizer", "vae"):
        shutil.copytree(base / part, folder / part)
    if "image_dim" in changes:
        write_image_encoder(folder / "image_encoder", **TINY_CLIP)
        index["image_encoder"] = ["transformers", "CLIPVisionModel"]
    if "expand_timesteps" in index:
        patches = {"patch_size": 2, "in_channels": 12, "out_channels": 12, "scale_factor_spatial": 16}
        write_vae(folder / "vae", base_dim=8, num_res_blocks=1, z_dim=48, is_residual=True, **patches)
    write_index(folder, **index)


def write_index(folder: Path, **changes: Any) -> None:
    index = {
        "_class_name": "WanPipeline",
        "text_encoder": ["transformers", "UMT5EncoderModel"],
        "tokenizer": ["transformers", "PreTrainedTokenizerFast"],
        "transformer": ["diffusers", "WanTransformer3DModel"],
        "vae": ["diffusers", "AutoencoderKLWan"],
    }
    (folder / "model_index.json").write_text(json.dumps(index | changes), encoding="utf-8")
