"""Recovers the true shapes of a Wan transformer's tensors from those in a file. Needs no torch.

GGML has at most four axes, so converters fold some, each in its own way. stable-diffusion.cpp's rule, for example,
stores the patch embedding [dim, channels, 1, 2, 2] as [dim * channels, 1, 2, 2].
TurboDiffusion stores it as a linear layer, [dim, channels * 4].
"""

from collections.abc import Mapping, Sequence
from math import prod

from shared.weights.parts import GgufShape

_PATCH = 1, 2, 2  # frames, rows and columns


def with_true_shapes(shapes: Mapping[str, Sequence[int]]) -> dict[str, Sequence[int]]:
    """The shapes, by official name, with each known reshape undone. Any other shape is left as it is."""
    restored = dict(shapes)
    for name, stored in shapes.items():
        if isinstance(stored, GgufShape):
            true_shape = _true_shape(name, prod(stored), shapes)
            if stored.is_reshape_of(true_shape):
                restored[name] = true_shape
    for name, shape in restored.items():
        if len(shape) == 2 and name == "patch_embedding.weight" and shape[1] % prod(_PATCH) == 0:
            restored[name] = shape[0], shape[1] // prod(_PATCH), *_PATCH
        elif len(shape) == 2 and name.endswith(".proj_l.weight"):
            restored[name] = *shape, 1  # see `TransformerConfig.block_shapes`
    return restored


def _true_shape(name: str, values: int, shapes: Mapping[str, Sequence[int]]) -> tuple[int, ...]:
    """The shape of the tensor that has this name and this many values. The lengths of biases settle it."""

    def outputs_of(module: str) -> int:
        return prod(shapes.get(f"{module}.bias", (values,))) or 1

    if name.endswith(("modulation", "emb_pos")):
        width = outputs_of("img_emb.proj.0" if name.endswith("emb_pos") else "patch_embedding")
        return 1, values // width, width
    rows = outputs_of(name.rpartition(".")[0])
    if name.endswith("patch_embedding.weight"):
        return rows, values // (rows * prod(_PATCH)), *_PATCH
    return (values,) if values == rows else (rows, values // rows)
