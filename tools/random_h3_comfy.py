"""ComfyUI's default set of H3 files with random weights, tiny or at the real size of 42 GB.

Layers of one shape hold the same values, so the time goes into writing and not into drawing them.
"""

import json
import re
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKLMiniMaxH3, MiniMaxH3Transformer3DModel
from torch import Tensor
from transformers import Qwen3VLConfig, Qwen3VLForConditionalGeneration

from models.h3.text_config import FIRST_EXTRA_ID, TextConfig
from shared.kernels.rotation import group_for
from shared.weights.mapping import DTYPES
from tools import h3_layouts, random_h3
from tools.h3_layouts import Tensors
from tools.random_model import random_tensor
from tools.random_weights import random_comfy_layer

FILES = {
    "transformer": "diffusion_models/minimax_h3_fl2va_pruned_int8_convrot.safetensors",
    "text_encoder": "text_encoders/qwen3vl_32b_minimax_h3_nvfp4_awq.safetensors",
    "tokenizer": "tokenizer",
    "vae": "vae/minimax_h3_video_vae_fp16.safetensors",
    "audio_vae": "vae/minimax_h3_audio_vae_fp32.safetensors",
}
FULL_TEXT = {
    "hidden_size": 5120,
    "intermediate_size": 25600,
    "num_hidden_layers": 64,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
FULL_VISION = {"out_hidden_size": 5120}  # the rest is as transformers' defaults
_LARGE_MATRIX = re.compile(r"(?:blocks|model\.layers)\.(\d+)\.(?:attn|self_attn|mlp)\..*weight")
_WRITERS = 8  # threads
_TYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

# Makes a tensor's stand-ins, by what takes the place of its name's last word, from that word and the shape.
Maker = Callable[[str, tuple[int, ...]], Tensors]


def write_comfy_set(
    folder: Path, full_size: bool, device: str = "cpu", written_layers: int | None = None
) -> dict[str, Path]:
    """Writes the pruned rotated INT8 transformer, the NVFP4 encoder, both VAEs and a tokenizer. Returns their paths.

    From `written_layers` on, the matrices of blocks and text layers are holes: they read as zeros, and take no disk.
    """
    paths = {part: folder / name for part, name in FILES.items()}
    unused = FIRST_EXTRA_ID - len(random_h3.byte_tokenizer()) if full_size else 0
    random_h3.byte_tokenizer(unused).save_pretrained(paths["tokenizer"])
    for part, tensors in comfy_set(full_size, device).items():
        for name, tensor in tensors.items():
            layer = _LARGE_MATRIX.fullmatch(name)
            if layer and tensor.ndim == 2 and written_layers is not None and int(layer[1]) >= written_layers:
                tensors[name] = tensor.to("meta")
        write_safetensors(paths[part], tensors)
    return paths


def comfy_set(full_size: bool, device: str) -> dict[str, Tensors]:
    """Each file's tensors. They are drawn on the device and then moved to the CPU, unless the device is "meta"."""

    def sizes(tiny: dict[str, Any], full: dict[str, Any] | None = None) -> dict[str, Any]:
        return (full or {}) if full_size else tiny

    vocabulary = {"vocab_size": TextConfig.vocabulary if full_size else 512}
    text_config = Qwen3VLConfig(
        text_config=vocabulary | sizes(random_h3.TINY_TEXT, FULL_TEXT),
        vision_config=sizes(random_h3.TINY_VISION, FULL_VISION),
    )
    with torch.device("meta"):
        transformer: Any = MiniMaxH3Transformer3DModel(**sizes(random_h3.TINY_TRANSFORMER))
        text_encoder = Qwen3VLForConditionalGeneration(text_config)
        vae: Any = AutoencoderKLMiniMaxH3(**sizes(random_h3.TINY_VAE))
        empty_transformer = h3_layouts.pruned(h3_layouts.original_transformer(transformer.state_dict()))
    with torch.device(device):
        audio_vae = random_h3.random_audio_vae(**sizes(random_h3.TINY_AUDIO_VAE))
        drawn = {
            "transformer": _drawn(empty_transformer, _in_transformer),
            "text_encoder": _drawn(h3_layouts.comfy_text_encoder(text_encoder.state_dict()), _in_text_encoder),
            "vae": _drawn(h3_layouts.original_vae(vae.state_dict(), vae.config), _in_vae),
            "audio_vae": h3_layouts.comfy_audio_vae(audio_vae.state_dict(), audio_vae.config),
        }
    to_cpu = cache(lambda tensor: tensor if tensor.is_meta else tensor.cpu())
    return {part: {name: to_cpu(tensor) for name, tensor in tensors.items()} for part, tensors in drawn.items()}


def write_safetensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Writes tensors that may share memory, in several threads. One on the meta device leaves a hole in the file."""
    header = {}
    starts = {}
    end = 0
    for name in sorted(tensors, key=lambda name: -tensors[name].itemsize):  # which keeps each aligned
        tensor = tensors[name]
        starts[name], end = end, end + tensor.nbytes
        header[name] = {"dtype": _TYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": [starts[name], end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)

    def write(name: str) -> None:
        with path.open("r+b") as file:
            file.seek(8 + len(text) + starts[name])
            file.write(tensors[name].reshape(-1).view(torch.uint8).numpy().data)

    with ThreadPoolExecutor(_WRITERS) as pool:
        list(pool.map(write, [name for name, tensor in tensors.items() if not tensor.is_meta]))


def _drawn(empty: Tensors, make: Maker) -> Tensors:
    """Random tensors in place of empty ones. `make` is asked once for all the layers that differ only in number."""
    make = cache(make)
    drawn = {}
    for name, tensor in empty.items():
        stem = name[: name.rfind(".") + 1]
        made = make(re.sub(r"\d+\.", "0.", name), tuple(tensor.shape))
        drawn |= {stem + leaf: values for leaf, values in made.items()}
    return drawn


def _in_transformer(name: str, shape: tuple[int, ...]) -> Tensors:
    if re.match(r"blocks\.0\.(attn|mlp)\.", name) and len(shape) == 2:
        return _int8(shape, shape[1] ** -0.5, convrot=True, convrot_groupsize=group_for(shape[1]))
    is_fp32 = re.search("patch_proj|_out|table|inv_freq", name)
    return _plain(name, shape, torch.float32 if is_fp32 else torch.bfloat16)


def _in_text_encoder(name: str, shape: tuple[int, ...]) -> Tensors:
    if "embed_tokens" in name:
        return _int8(shape, 1.0)
    if not name.startswith("model.layers.") or len(shape) != 2:
        return _plain(name, shape, torch.bfloat16)
    layer = random_comfy_layer("nvfp4", shape[0], shape[1], str(torch.get_default_device())) | _marker(format="nvfp4")
    is_smoothed = "o_proj" in name or "down_proj" in name
    return layer | {"pre_quant_scale": (0.5 + torch.rand(shape[1])).bfloat16()} if is_smoothed else layer


def _in_vae(name: str, shape: tuple[int, ...]) -> Tensors:
    return {name: torch.ones(shape).half()} if name == "latents_std" else _plain(name, shape, torch.float16)


def _plain(name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensors:
    return {name.rpartition(".")[2]: random_tensor(name, shape, dtype, str(torch.get_default_device()))}


def _int8(shape: tuple[int, ...], size: float, **options: object) -> Tensors:
    """A matrix whose values have about that size."""
    codes = torch.randint(-127, 128, shape, dtype=torch.int8)
    scales = size / 73 * (0.5 + torch.rand(shape[0], 1))  # uniform codes have a deviation of 73
    return {"weight": codes, "weight_scale": scales} | _marker(format="int8_tensorwise", **options)


def _marker(**description: object) -> Tensors:
    return {"comfy_quant": torch.tensor(list(json.dumps(description).encode()), dtype=torch.uint8, device="cpu")}
