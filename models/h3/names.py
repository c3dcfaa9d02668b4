"""Translates the names of a transformer's tensors, in either published layout, into those of `config.py`.

The original layout, which ComfyUI keeps, fuses Q, K and V. Both layouts fuse the feed-forward layer's gate and value,
in opposite orders. Needs no torch.
"""

import re
from functools import lru_cache

from shared.weights.parts import Cut, Piece

_PREFIX = re.compile(r"^((base_model|model|diffusion_model|transformer|pipe|dit)\.)*(lora_unet_+|lycoris_)?")
_STACKS = {
    "blocks": "blocks",
    "transformer_blocks": "blocks",
    "token_refiner_blocks": "refiner",
    "token_refiner_refiner_blocks": "refiner",
}
# For each of our modules, its original name and its Diffusers name. Those of a block are relative to it.
_IN_A_BLOCK = {
    "norm1": ("norm1", "norm1"),
    "norm2": ("norm2", "norm2"),
    "attn.norm_q": ("attn.q_norm", "attn.norm_q"),
    "attn.norm_k": ("attn.k_norm", "attn.norm_k"),
    "attn.o": ("attn.out_proj", "attn.to_out.0"),
    "ff.down": ("mlp.fc2", "ff.net.2"),
    "adaln": ("adaln_proj.linear", "adaln_proj.linear"),
}
_AROUND_THE_BLOCKS = {
    "video_in": ("video_patch_proj", "proj_in"),
    "audio_in": ("audio_patch_proj", "audio_proj_in"),
    "text_in": ("condition_proj", "context_embedder"),
    "refiner_norm": ("token_refiner.final_norm", "token_refiner.final_norm"),
    "time_in": ("time_embedder.proj_in", "time_embedder.linear_1"),
    "time_out": ("time_embedder.proj_out", "time_embedder.linear_2"),
    "head.norm": ("final_layer.norm", "norm_out.norm"),
    "head.adaln": ("final_layer.adaln_proj.linear", "norm_out.linear"),
    "head.video": ("final_layer.video_out", "proj_out"),
    "head.audio": ("final_layer.audio_out", "audio_proj_out"),
}
# Some LoRA formats write underscores in place of dots, so names are compared in that form.
_BLOCK_MODULES = {theirs.replace(".", "_"): (ours,) for ours, names in _IN_A_BLOCK.items() for theirs in names} | {
    "attn_qkv_proj": ("attn.q", "attn.k", "attn.v"),
    "mlp_fc1": ("ff.gate", "ff.up"),
    "ff_net_0_proj": ("ff.up", "ff.gate"),
    **{f"attn_to_{projection}": (f"attn.{projection}",) for projection in "qkv"},
}
_OTHER_MODULES = {theirs.replace(".", "_"): ours for ours, names in _AROUND_THE_BLOCKS.items() for theirs in names}


@lru_cache(maxsize=2**12)  # a job's checks rename each of a thousand tensors several times
def module_pieces(module: str, qkv_run: int | None = None) -> tuple[Piece, ...]:
    """Our modules that a file's module holds. Empty if it is unknown.

    `qkv_run` is the width of a head if the file interleaves Q, K and V head by head, and None if it stacks them.
    """
    flat = _PREFIX.sub("", module).replace(".attn.orig.", ".attn.").replace(".", "_")  # vdn wraps each attention
    if flat in _OTHER_MODULES:
        return (Piece(_OTHER_MODULES[flat]),)
    match = re.fullmatch(r"([a-z_]+)_(\d+)_(.+)", flat)
    if not match or match[1] not in _STACKS:
        return ()
    names = [f"{_STACKS[match[1]]}.{match[2]}.{name}" for name in _BLOCK_MODULES.get(match[3], ())]
    if len(names) == 1:
        return (Piece(names[0]),)
    run = qkv_run if len(names) == 3 else None
    return tuple(Piece(name, Cut(number, len(names), run)) for number, name in enumerate(names))


def tensor_pieces(name: str, qkv_run: int | None = None) -> list[Piece]:
    """As `module_pieces`, for a checkpoint's tensor. One that is unknown keeps its name, so that it can be reported."""
    plain = _PREFIX.sub("", name)
    if plain == "rope.inv_freq":
        return []
    if plain == "adaln_t_table":
        return [Piece("time_table")]
    module, _, leaf = name.rpartition(".")
    return [Piece(f"{ours}.{leaf}", cut) for ours, cut in module_pieces(module, qkv_run)] or [Piece(plain)]
