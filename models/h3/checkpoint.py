"""Maps an H3 transformer's checkpoint and its LoRAs, in any layout, under the names of `config.py`."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from models.h3.config import TimePath, TransformerConfig
from models.h3.lora import ROW_ROLES, match_lora
from models.h3.names import tensor_pieces
from models.h3.transformer_files import (
    INTERLEAVED,
    STACKED,
    read_config,
    read_time_path,
    stated_qkv_order,
    usual_qkv_order,
)
from shared.errors import UserError
from shared.monitor import Monitor
from shared.weights.checkpoint import map_tensors, reshaped, without_padding
from shared.weights.header import Shapes
from shared.weights.linear import Weights
from shared.weights.lora import LoraWeights
from shared.weights.mapping import map_as_stored
from shared.weights.row_cuts import cut_rows, renamed_weights
from shared.weights.stored import StoredWeight

_MEASURED_BLOCKS = 8
_MEASURED_ROWS = 4  # of each head's Q, K and V
# An order counts as measured if it explains this share of the variance of the heads' sizes, and the other far less.
_CLEAR_SHARE = 0.25
_CLEAR_RATIO = 10
_FEWEST_HEADS = 8  # with fewer, chance alone could reach that share


def map_transformer(path: Path) -> Weights:
    """The tensors and their companions. They are views of the file, so they take no RAM of their own."""
    config = read_config(path)
    shapes = config.shapes(read_time_path(path))
    tensors = map_tensors(path)
    qkv_run = config.head_width if _is_interleaved(path, tensors, config) else None
    pieces = {name: tensor_pieces(name, qkv_run) for name in tensors}
    stored_shapes: Shapes = {}
    for name, held in pieces.items():
        if held and (shape := shapes.get(held[0].name)):
            stored_shapes[name] = len(held) * shape[0], *shape[1:]
    tensors = reshaped(without_padding(tensors, stored_shapes), stored_shapes)
    return renamed_weights(tensors, {name: pieces[name] for name in stored_shapes})


def open_lora(path: Path, strength: float, config: TransformerConfig, time: TimePath, monitor: Monitor) -> LoraWeights:
    """A LoRA whose changes are by our names. Of a fused layer's, each part gets its rows of the up matrix."""
    matches, notices = match_lora(path, config, time)
    for notice in notices:
        monitor.notice(notice)
    tensors = map_as_stored(path)
    changes = {}
    for name, (change, cut) in matches.items():
        keys = dict(change.keys)
        if cut:
            for role in keys.keys() & ROW_ROLES:
                keys[role] = f"{role} of {name}"
                tensors[keys[role]] = cut_rows(tensors[change.keys[role]], cut)
        changes[name] = replace(change, keys=keys)
    return LoraWeights(tensors, changes, strength)


def _is_interleaved(path: Path, tensors: Weights, config: TransformerConfig) -> bool:
    """Whether the rows of a fused QKV go head by head. Names and shapes are the same if they do not."""
    fused = [name for name in tensors if name.endswith("qkv_proj.weight") and "refiner" not in name]
    if not fused:
        return False
    matrices = [StoredWeight.of(tensors, name) for name in sorted(fused)[:_MEASURED_BLOCKS]]
    order = stated_qkv_order(path) or _measured_qkv_order(matrices, config) or usual_qkv_order(path)
    if not order:
        raise UserError(
            f'"{path}" fuses Q, K and V, and nothing shows whether it stacks them, as ComfyUI\'s files do, or '
            f'interleaves them, as MiniMax\'s do. The wrong order gives noise. Put "{STACKED}" or "{INTERLEAVED}" '
            "into its name, or use a file from Comfy-Org."
        )
    return order == INTERLEAVED


def _measured_qkv_order(matrices: list[StoredWeight], config: TransformerConfig) -> str | None:
    """The order that the sizes of the rows show, or None. Training leaves Q, K and V with different sizes."""
    if config.heads < _FEWEST_HEADS:
        return None
    rows = torch.arange(0, 3 * config.attention_dim, config.head_width // _MEASURED_ROWS)
    sizes = torch.stack([matrix.select(rows).real(torch.float32).square().mean(1) for matrix in matrices])
    sizes = sizes.view(len(matrices), 3 * config.heads, -1).mean(2).clamp(min=1e-30).log()
    sizes -= sizes.mean(1, keepdim=True)

    def explained(group_means: Tensor) -> float:
        return float(group_means.square().mean() / sizes.square().mean())

    stacked = explained(sizes.unflatten(1, (3, -1)).mean(2))
    interleaved = explained(sizes.unflatten(1, (-1, 3)).mean(1))
    if stacked > max(_CLEAR_SHARE, _CLEAR_RATIO * interleaved):
        return STACKED
    return INTERLEAVED if interleaved > max(_CLEAR_SHARE, _CLEAR_RATIO * stacked) else None
