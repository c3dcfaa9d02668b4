"""The UMT5 text encoder's dimensions and tensors. We use the tensor names of the transformers library."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from shared.errors import UserError
from shared.weights.header import Shapes, differences, read_config, read_shapes

T = TypeVar("T")

_OLD_LAYER = r"(?:blocks|enc\.blk)\.(\d+)\."
_NEW_LAYER = r"encoder.block.\1.layer."
# A pattern for a module's name in Wan's files or in GGUF, and its name in transformers.
_RENAMED = {
    r"token_embedding|token_embd|encoder\.embed_tokens": "shared",
    r"norm|enc\.output_norm": "encoder.final_layer_norm",
    _OLD_LAYER + "(?:norm1|attn_norm)": _NEW_LAYER + "0.layer_norm",
    _OLD_LAYER + "attn[._]([qkvo])": _NEW_LAYER + r"0.SelfAttention.\2",
    _OLD_LAYER + r"(?:pos_embedding\.embedding|attn_rel_b)": _NEW_LAYER + "0.SelfAttention.relative_attention_bias",
    _OLD_LAYER + "(?:norm2|ffn_norm)": _NEW_LAYER + "1.layer_norm",
    _OLD_LAYER + r"(?:ffn\.gate\.0|ffn_gate)": _NEW_LAYER + "1.DenseReluDense.wi_0",
    _OLD_LAYER + r"(?:ffn\.fc1|ffn_up)": _NEW_LAYER + "1.DenseReluDense.wi_1",
    _OLD_LAYER + r"(?:ffn\.fc2|ffn_down)": _NEW_LAYER + "1.DenseReluDense.wo",
}
_UNUSED = ("spiece_model", "decoder.", "lm_head.")


def with_transformers_names(tensors: Mapping[str, T]) -> dict[str, T]:
    """A checkpoint's entries under the names of transformers, from those of Wan's own files or of GGUF."""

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
    """The dimensions of a UMT5 encoder, named as in `transformers.UMT5Config`."""

    vocab_size: int
    d_model: int
    d_kv: int
    d_ff: int
    num_layers: int
    num_heads: int
    relative_attention_num_buckets: int

    @classmethod
    def from_path(cls, path: Path) -> "TextConfig":
        """Reads the dimensions from headers alone. Raises `UserError` unless the path is a whole UMT5 encoder."""
        # The published int8 file has one more vector for each layer than its format uses.
        found = with_transformers_names(read_shapes(path, skip_extras=True))

        def matrix(module: str) -> tuple[int, ...]:
            shape = found.get(f"{module}.weight", ())
            if len(shape) != 2 or 0 in shape:
                raise UserError(
                    f'"{path}" is not a whole UMT5 encoder: it lacks "{module}.weight". '
                    "Use the text encoder that came with the transformer, or download it again."
                )
            return shape

        vocabulary, width = matrix("shared")
        first = "encoder.block.0.layer"
        buckets, heads = matrix(f"{first}.0.SelfAttention.relative_attention_bias")
        attention_width = matrix(f"{first}.0.SelfAttention.q")[0]
        ffn_width = matrix(f"{first}.1.DenseReluDense.wi_0")[0]
        layers = len({name.split(".")[2] for name in found if name.startswith("encoder.block.")})
        config = cls(
            vocab_size=vocabulary,
            d_model=width,
            d_kv=attention_width // heads,
            d_ff=ffn_width,
            num_layers=read_config(path).get("num_layers", layers),
            num_heads=heads,
            relative_attention_num_buckets=buckets,
        )
        if mismatches := differences(found, config.shapes()):
            raise UserError(f'"{path}" is not a whole UMT5 encoder. Tensors: {mismatches}. Download it again.')
        return config

    def shapes(self) -> Shapes:
        """Every tensor of the encoder."""
        width = self.d_model
        attention_width = self.d_kv * self.num_heads
        layer: Shapes = {
            **{f"0.SelfAttention.{name}": (attention_width, width) for name in "qkv"},
            "0.SelfAttention.o": (width, attention_width),
            "0.SelfAttention.relative_attention_bias": (self.relative_attention_num_buckets, self.num_heads),
            **{f"1.DenseReluDense.wi_{side}": (self.d_ff, width) for side in (0, 1)},
            "1.DenseReluDense.wo": (width, self.d_ff),
            **{f"{half}.layer_norm": (width,) for half in (0, 1)},
        }
        shapes: Shapes = {"shared.weight": (self.vocab_size, width), "encoder.final_layer_norm.weight": (width,)}
        for index in range(self.num_layers):
            shapes |= {f"encoder.block.{index}.layer.{name}.weight": shape for name, shape in layer.items()}
        return shapes
