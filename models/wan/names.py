"""Translates the names of a transformer's tensors into Wan's official ones, which this project uses."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import TypeVar

T = TypeVar("T")

_PREFIX = re.compile(r"^(model\.diffusion_model\.|diffusion_model\.|model\.|net\.)")
_FROM_DIFFUSERS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in {
        r"^condition_embedder\.time_embedder\.linear_1": "time_embedding.0",
        r"^condition_embedder\.time_embedder\.linear_2": "time_embedding.2",
        r"^condition_embedder\.time_proj": "time_projection.1",
        r"^condition_embedder\.text_embedder\.linear_1": "text_embedding.0",
        r"^condition_embedder\.text_embedder\.linear_2": "text_embedding.2",
        r"^condition_embedder\.image_embedder\.norm1": "img_emb.proj.0",
        r"^condition_embedder\.image_embedder\.ff\.net\.0\.proj": "img_emb.proj.1",
        r"^condition_embedder\.image_embedder\.ff\.net\.2": "img_emb.proj.3",
        r"^condition_embedder\.image_embedder\.norm2": "img_emb.proj.4",
        r"^condition_embedder\.image_embedder\.pos_embed": "img_emb.emb_pos",
        r"^scale_shift_table": "head.modulation",
        r"^proj_out": "head.head",
        r"\.scale_shift_table": ".modulation",
        r"(?<=\d)\.block\.": ".",  # Animate 2's official files
        r"\.attn1\.": ".self_attn.",
        r"(?<=\d)\.to_gate_compress": ".self_attn.to_gate_compress",
        r"\.attn_op\.local_attn\.proj_l": ".proj_l",  # TurboDiffusion's
        r"\.attn2\.": ".cross_attn.",
        r"\.to_out\.0": ".o",
        r"\.to_([qkv])\b": r".\1",
        r"\.add_([kv])_proj": r".\1_img",
        r"\.norm_added_k": ".norm_k_img",
        r"\.norm2\b": ".norm3",
        r"\.ffn\.net\.0\.proj": ".ffn.0",
        r"\.ffn\.net\.2": ".ffn.2",
        r"\.proj_in": ".before_proj",
        r"\.proj_out": ".after_proj",
    }.items()
]
# The published Diffusers image-to-video checkpoints carry this tensor, which no model uses.
_UNUSED = ".norm_added_q."
# An all-in-one file holds the other parts of the model too.
_OTHER_PARTS = ("vae.", "text_encoders.")
# Some LoRA formats write underscores in place of dots.
_FROM_FLAT_DIFFUSERS = [(re.compile(old.pattern.replace(r"\.", "[._]")), new) for old, new in _FROM_DIFFUSERS]


@lru_cache(maxsize=2**13)  # a job's checks rename each of a thousand tensors several times
def official_name(name: str) -> str:
    """The official name of a tensor, from its Diffusers name or from an official one with a prefix."""
    name = _PREFIX.sub("", name)
    for pattern, replacement in _FROM_DIFFUSERS:
        name = pattern.sub(replacement, name)
    return name


def flat_name(module: str) -> str:
    """A module's official name with underscores for dots. The input may be of either naming, with dots or without."""
    for pattern, replacement in _FROM_FLAT_DIFFUSERS:
        module = pattern.sub(replacement, module)
    return module.replace(".", "_")


def with_official_names(tensors: Mapping[str, T]) -> dict[str, T]:
    """A checkpoint's entries under their official names, without those that are not the transformer's."""
    kept = (name for name in tensors if _UNUSED not in name and not name.startswith(_OTHER_PARTS))
    return {official_name(name): tensors[name] for name in kept}
