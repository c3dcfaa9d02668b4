"""The dimensions and tensors of H3's text encoder, Qwen3-VL, under the names of transformers. Needs no torch."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from shared.errors import UserError
from shared.memo import remembered
from shared.weights.header import Shapes, differences, read_shapes

T = TypeVar("T")

LAYERS = 50  # H3 takes the hidden state after this many, with no final norm
MOST_PROMPT_TOKENS = 4096
FIRST_EXTRA_ID = 151669  # of the tokens that H3 adds to Qwen3's
IMAGE_PATCH = 16  # pixels along each side
MERGE = 2  # patches along each side of an image's token
EMBEDDING = "language_model.embed_tokens.weight"

_TEXT_NAME = re.compile(r"(?:model\.)?(?:language_model\.)?(embed_tokens\..*|layers\.(\d+)\..*)")
_VISION_NAME = re.compile(r"(?:model\.)?(visual\..*)")


def with_transformers_names(tensors: Mapping[str, T]) -> dict[str, T]:
    """The entries that H3 uses, from a checkpoint with transformers' names or with ComfyUI's."""
    used = {}
    for name, value in tensors.items():
        if text := _TEXT_NAME.fullmatch(name):
            if int(text[2] or 0) < LAYERS:
                used[f"language_model.{text[1]}"] = value
        elif vision := _VISION_NAME.fullmatch(name):
            used[vision[1]] = value
    return used


def is_text_encoder(tensors: Mapping[str, object]) -> bool:
    """Whether these are the tensors of a Qwen3-VL that is deep enough. Other models use its smaller sizes."""
    names = with_transformers_names(tensors)
    last_norm = f"language_model.layers.{LAYERS - 1}.self_attn.q_norm.weight"
    return last_norm in names and "visual.deepstack_merger_list.0.norm.weight" in names


@dataclass(frozen=True)
class TextConfig:
    """The dimensions that shapes show. The defaults are those of Qwen3-VL-32B."""

    vocabulary: int = 151936
    width: int = 5120
    ffn_width: int = 25600
    heads: int = 64
    key_heads: int = 8
    head_width: int = 128
    vision_layers: int = 27
    vision_width: int = 1152
    vision_ffn_width: int = 4304
    vision_positions: int = 2304

    def shapes(self) -> Shapes:
        """Every tensor that H3 uses."""
        queries = self.heads * self.head_width
        keys = self.key_heads * self.head_width
        layer = {
            "self_attn.q_proj": (queries, self.width),
            "self_attn.k_proj": (keys, self.width),
            "self_attn.v_proj": (keys, self.width),
            "self_attn.o_proj": (self.width, queries),
            "self_attn.q_norm": (self.head_width,),
            "self_attn.k_norm": (self.head_width,),
            "mlp.gate_proj": (self.ffn_width, self.width),
            "mlp.up_proj": (self.ffn_width, self.width),
            "mlp.down_proj": (self.width, self.ffn_width),
            "input_layernorm": (self.width,),
            "post_attention_layernorm": (self.width,),
        }
        shapes: Shapes = {EMBEDDING: (self.vocabulary, self.width)}
        for index in range(LAYERS):
            shapes |= {f"language_model.layers.{index}.{name}.weight": shape for name, shape in layer.items()}
        return shapes | self._vision_shapes()

    def _vision_shapes(self) -> Shapes:
        width = self.vision_width
        merged = width * MERGE**2
        block = {
            "norm1": (width,),
            "norm2": (width,),
            "attn.qkv": (3 * width, width),
            "attn.proj": (width, width),
            "mlp.linear_fc1": (self.vision_ffn_width, width),
            "mlp.linear_fc2": (width, self.vision_ffn_width),
        }
        modules: Shapes = {"patch_embed.proj": (width, 3, 2, IMAGE_PATCH, IMAGE_PATCH)}
        for index in range(self.vision_layers):
            modules |= {f"blocks.{index}.{name}": shape for name, shape in block.items()}
        for merger in ("merger", *(f"deepstack_merger_list.{index}" for index in range(3))):
            modules[f"{merger}.norm"] = (width if merger == "merger" else merged,)
            modules[f"{merger}.linear_fc1"] = merged, merged
            modules[f"{merger}.linear_fc2"] = self.width, merged
        shapes: Shapes = {"visual.pos_embed.weight": (self.vision_positions, width)}
        for name, shape in modules.items():
            shapes |= {f"visual.{name}.weight": shape, f"visual.{name}.bias": shape[:1]}
        return shapes


@remembered
def read_text_config(path: Path) -> TextConfig:
    """Reads the dimensions from headers alone. Raises `UserError` unless the path holds all that H3 uses."""
    found = with_transformers_names(read_shapes(path, skip_extras=True))

    def rows(module: str) -> int:
        shape = found.get(f"{module}.weight")
        if not shape or not shape[0]:
            raise UserError(
                f'"{path}" is not a whole Qwen3-VL with its vision tower: it lacks "{module}.weight". Use the '
                "text_encoder folder of MiniMax H3, or one of Comfy-Org's qwen3vl_32b_minimax_h3 files."
            )
        return shape[0]

    first = "language_model.layers.0"
    head_width = rows(f"{first}.self_attn.q_norm")
    config = TextConfig(
        vocabulary=rows("language_model.embed_tokens"),
        width=rows(f"{first}.input_layernorm"),
        ffn_width=rows(f"{first}.mlp.up_proj"),
        heads=rows(f"{first}.self_attn.q_proj") // head_width,
        key_heads=rows(f"{first}.self_attn.k_proj") // head_width,
        head_width=head_width,
        vision_layers=len({name.split(".")[2] for name in found if name.startswith("visual.blocks.")}),
        vision_width=rows("visual.merger.norm"),
        vision_ffn_width=rows("visual.blocks.0.mlp.linear_fc1"),
        vision_positions=rows("visual.pos_embed"),
    )
    if mismatches := differences(found, config.shapes()):
        raise UserError(
            f'"{path}" is not a whole Qwen3-VL of {LAYERS} layers or more. Tensors: {mismatches}. Download it again.'
        )
    return config
