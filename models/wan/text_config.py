"""A UMT5 encoder's dimensions and tensors. Ours are the names of transformers; Wan's and GGUF's map onto them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from shared.errors import UserError
from shared.weights.header import Shapes, differences, read_config, read_shapes

T = TypeVar("T")

_LAYER = r"(?:blocks|enc\.blk)\.(\d+)\."
_OURS = r"encoder.block.\1.layer."
_RENAMED = {
    r"token_embedding|token_embd|encoder\.embed_tokens": "shared",
    r"norm|enc\.output_norm": "encoder.final_layer_norm",
    _LAYER + "(?:norm1|attn_norm)": _OURS + "0.layer_norm",
    _LAYER + "attn[._]([qkvo])": _OURS + r"0.SelfAttention.\2",
    _LAYER + r"(?:pos_embedding\.embedding|attn_rel_b)": _OURS + "0.SelfAttention.relative_attention_bias",
    _LAYER + "(?:norm2|ffn_norm)": _OURS + "1.layer_norm",
    _LAYER + r"(?:ffn\.gate\.0|ffn_gate)": _OURS + "1.DenseReluDense.wi_0",
    _LAYER + r"(?:ffn\.fc1|ffn_up)": _OURS + "1.DenseReluDense.wi_1",
    _LAYER + r"(?:ffn\.fc2|ffn_down)": _OURS + "1.DenseReluDense.wo",
}
_UNUSED = ("spiece_model", "decoder.", "lm_head.")


def with_transformers_names(tensors: Mapping[str, T]) -> dict[str, T]:
    def renamed(name: str) -> str:
        module, _, leaf = name.rpartition(".")
        for pattern, replacement in _RENAMED.items():
            if match := re.fullmatch(pattern, module):
                return f"{match.expand(replacement)}.{leaf}"
        return name

    # A file may hold the embedding under both of its names, and only one of them quantised.
    unused = (*_UNUSED, "encoder.embed_tokens.") if "shared.weight" in tensors else _UNUSED
    return {renamed(name): value for name, value in tensors.items() if not name.startswith(unused)}


@dataclass(frozen=True)
class TextConfig:
    vocab_size: int
    d_model: int
    d_kv: int
    d_ff: int
    num_layers: int
    num_heads: int
    relative_attention_num_buckets: int

    @classmethod
    def from_path(cls, path: Path) -> "TextConfig":
        """Reads headers only, and refuses a file or folder that is not a whole UMT5 encoder."""
        # The published int8 file has one more vector for each layer than its format uses.
        found = with_transformers_names(read_shapes(path, skip_extras=True))

        def matrix(module: str) -> tuple[int, ...]:
            if len(shape := found.get(f"{module}.weight", ())) != 2 or 0 in shape:
                raise UserError(
                    f'"{path}" is not a whole UMT5 encoder: it lacks "{module}.weight". '
                    "Use the text encoder that came with the transformer, or download it again."
                )
            return shape

        (vocabulary, width), first = matrix("shared"), "encoder.block.0.layer"
        buckets, heads = matrix(f"{first}.0.SelfAttention.relative_attention_bias")
        inner, hidden = matrix(f"{first}.0.SelfAttention.q")[0], matrix(f"{first}.1.DenseReluDense.wi_0")[0]
        layers = len({name.split(".")[2] for name in found if name.startswith("encoder.block.")})
        config = cls(
            vocabulary, width, inner // heads, hidden, read_config(path).get("num_layers", layers), heads, buckets
        )
        if faults := differences(found, config.shapes()):
            raise UserError(f'"{path}" is not a whole UMT5 encoder. Tensors: {faults}. Download it again.')
        return config

    def shapes(self) -> Shapes:
        width, inner = self.d_model, self.d_kv * self.num_heads
        layer: Shapes = {
            **{f"0.SelfAttention.{name}": (inner, width) for name in "qkv"},
            "0.SelfAttention.o": (width, inner),
            "0.SelfAttention.relative_attention_bias": (self.relative_attention_num_buckets, self.num_heads),
            **{f"1.DenseReluDense.wi_{side}": (self.d_ff, width) for side in (0, 1)},
            "1.DenseReluDense.wo": (width, self.d_ff),
            **{f"{half}.layer_norm": (width,) for half in (0, 1)},
        }
        shapes: Shapes = {"shared.weight": (self.vocab_size, width), "encoder.final_layer_norm.weight": (width,)}
        for index in range(self.num_layers):
            shapes |= {f"encoder.block.{index}.layer.{name}.weight": shape for name, shape in layer.items()}
        return shapes
