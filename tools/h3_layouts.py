"""H3's tensors in the original layout, which ComfyUI keeps, from those of diffusers and transformers.

This is the reverse of what `models/h3` does, written apart from it so that each checks the other.
"""

import re
from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.nn import functional as F

Tensors = dict[str, Tensor]

TABLE_ROWS = 1025
TABLE_WIDTH = 8
_TRANSFORMER_NAMES = {
    r"\btransformer_blocks\.": "blocks.",
    r"\brefiner_blocks\.": "blocks.",
    r"^proj_in\.": "video_patch_proj.",
    r"^audio_proj_in\.": "audio_patch_proj.",
    r"^context_embedder\.": "condition_proj.",
    r"\.linear_1\.": ".proj_in.",
    r"\.linear_2\.": ".proj_out.",
    r"^norm_out\.norm\.": "final_layer.norm.",
    r"^norm_out\.linear\.": "final_layer.adaln_proj.linear.",
    r"^proj_out\.": "final_layer.video_out.",
    r"^audio_proj_out\.": "final_layer.audio_out.",
    r"\.norm_([qk])\.": r".\1_norm.",
    r"\.to_out\.0\.": ".out_proj.",
    r"\.ff\.net\.0\.proj\.": ".mlp.fc1.",
    r"\.ff\.net\.2\.": ".mlp.fc2.",
}
_VAE_NAMES = {
    r"\.down_blocks\.": ".down.",
    r"\.resnets\.": ".block.",
    r"\.downsamplers\.0\.": ".downsample.",
    r"\.conv_shortcut\.": ".nin_shortcut.",
    r"\.proj_in\.": ".x_embedder.",
    r"\.to_out\.0\.": ".to_out.",
    r"\.net\.0\.proj\.": ".w1.",
    r"\.net\.2\.": ".w2.",
}


def original_transformer(tensors: Tensors, interleaved: bool = False) -> Tensors:
    """Single files stack Q, K and V, and MiniMax's own shards interleave them head by head."""
    fused = _fused(tensors, "qkv_proj", 128 if interleaved else None)
    return _renamed(fused, _TRANSFORMER_NAMES) | {"rope.inv_freq": 10_000 ** -(torch.arange(16) / 16)}


def pruned(original: Tensors, width: int = TABLE_WIDTH) -> Tensors:
    """A transformer whose time path is replaced by a table, fitted to it by SVD."""
    first, second = (
        (original[f"time_embedder.{name}.weight"], original[f"time_embedder.{name}.bias"])
        for name in ("proj_in", "proj_out")
    )
    half = first[0].shape[1] // 2
    angles = torch.linspace(0, 1, TABLE_ROWS)[:, None] * 10_000 ** -(torch.arange(half) / half)
    features = torch.cat((angles.cos(), angles.sin()), 1).to(first[0])
    embedded = F.silu(F.linear(F.silu(F.linear(features, *first)), *second))
    basis = torch.linalg.svd(embedded, full_matrices=False).Vh[:width].T
    kept = {name: tensor for name, tensor in original.items() if not name.startswith("time_embedder.")}
    narrowed = {name: tensor @ basis for name, tensor in kept.items() if name.endswith("adaln_proj.linear.weight")}
    return kept | narrowed | {"adaln_t_table": embedded @ basis}


def original_vae(tensors: Tensors, config: Mapping[str, list[float]]) -> Tensors:
    unused = {"decoder.mask_token": torch.zeros_like(tensors["decoder.register_tokens"][:, :1])}
    return _renamed(_fused(tensors, "to_qkv", 64), _VAE_NAMES) | unused | _statistics(config)


def comfy_audio_vae(tensors: Tensors, config: Mapping[str, list[float]]) -> Tensors:
    """Its weight norms are folded into plain weights."""
    plain = {name: tensor for name, tensor in tensors.items() if not name.endswith(("weight_g", "weight_v"))}
    for name in (name.removesuffix("_v") for name in tensors if name.endswith("weight_v")):
        plain[name] = torch._weight_norm(tensors[f"{name}_v"], tensors[f"{name}_g"])
    return plain | _statistics(config)


def comfy_text_encoder(tensors: Tensors) -> Tensors:
    """It ends after 50 layers, with neither a final norm nor a head."""
    renamed = _renamed(tensors, {r"^model\.language_model\.": "model.", r"^model\.visual\.": "visual."})
    is_unused: Callable[[str], object] = re.compile(r"lm_head\.|model\.norm\.|model\.layers\.[56]\d\.").match
    return {name: tensor for name, tensor in renamed.items() if not is_unused(name)}


def _fused(tensors: Tensors, qkv: str, head_width: int | None) -> Tensors:
    """Q, K and V joined, head by head if `head_width` is given, and the feed-forward layer's gate put first."""
    fused = {}
    for name, tensor in tensors.items():
        if ".to_q." in name:
            parts = [tensors[name.replace(".to_q.", f".to_{letter}.")] for letter in "qkv"]
            runs = [part.unflatten(0, (-1, head_width or len(part))) for part in parts]
            fused[name.replace(".to_q.", f".{qkv}.")] = torch.stack(runs, 1).flatten(0, 2)
        elif ".net.0.proj." in name:
            fused[name] = torch.cat(tensor.chunk(2)[::-1])
        elif ".to_k." not in name and ".to_v." not in name:
            fused[name] = tensor
    return fused


def _renamed(tensors: Tensors, replacements: Mapping[str, str]) -> Tensors:
    renamed = {}
    for name, tensor in tensors.items():
        for pattern, replacement in replacements.items():
            name = re.sub(pattern, replacement, name)
        renamed[name] = tensor
    return renamed


def _statistics(config: Mapping[str, list[float]]) -> Tensors:
    return {name: torch.tensor(config[name]) for name in ("latents_mean", "latents_std")}
