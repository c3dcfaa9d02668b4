"""Matches a LoRA's keys to the tensors of a Wan transformer. Only the header is read, and torch is not needed."""

import re
from collections import Counter, defaultdict
from math import prod
from pathlib import Path

from models.family import LoraInfo
from models.wan.config import TransformerConfig
from models.wan.names import flat_name
from shared.errors import UserError
from shared.memo import remembered
from shared.weights.header import Shapes, read_header
from shared.weights.lora_keys import RANK_MULTIPLE, Change, PeftConfig, split_key

# What the various trainers put before a module's name.
_PREFIX = re.compile(
    r"^((base_model|model|diffusion_model|transformer|pipe|dit)\.)*(lora_unet_+|lora_transformer_|lycoris_)?"
)
# For each kind of key that holds a plain difference: how the name of its target can end.
_DIFF_SUFFIXES = {"diff_b": ("_bias",), "diff_m": ("_modulation",), "diff": ("_weight", "")}
_IMAGE_BRANCH = re.compile(r"img_emb|[kv]_img")


@remembered
def inspect_lora(path: Path, config: TransformerConfig) -> LoraInfo:
    """Checks that a LoRA fits the transformer, and works out how much memory it adds to a block."""
    changes, notices = match_lora(path, config)
    entries = read_header(path).entries
    shapes = config.shapes()
    bytes_by_block = Counter[str]()
    for name, change in changes.items():
        block = re.match(r"(vace_)?blocks\.\d+", name)
        if not block:
            continue
        shape = shapes[name]
        # The constant at the end of each sum allows for the alignment of the tensors in a block's buffer.
        if len(shape) == 2:
            rank = entries[change.keys["down"]].shape[0] if "down" in change.keys else 0
            if "diff" in change.keys:  # a whole matrix of differences is held as a product of full rank
                rank += min(shape)
            padded_rank = rank + -rank % RANK_MULTIPLE
            # Two factors at 16 bits, and a scale in fp32 for each rank.
            bytes_by_block[block[0]] += padded_rank * (2 * sum(shape) + 4) + 768
        else:
            bytes_by_block[block[0]] += 4 * prod(shape) + 256
    return LoraInfo(notices, max(bytes_by_block.values(), default=0))


def match_lora(path: Path, config: TransformerConfig) -> tuple[dict[str, Change], tuple[str, ...]]:
    """The LoRA's change to each tensor, by the tensor's name, and a notice that counts the keys left out.

    Raises `UserError` if the LoRA is damaged or was made for another model.
    """
    header = read_header(path)
    shapes = config.shapes()
    # An underscore in a LoRA's key may stand for a dot, so keys are compared with the model's names written that way.
    by_flat_name = {name.replace(".", "_"): name for name in shapes}
    peft = PeftConfig(path, header)
    changes: dict[str, Change] = {}
    skipped: dict[str, list[str]] = defaultdict(list)  # keys, by the reason for leaving them out
    missing_blocks = []
    for key, entry in header.entries.items():
        module, role = split_key(path, key, entry)
        flat = flat_name(_PREFIX.sub("", module))
        suffixes = _DIFF_SUFFIXES.get(role or "", ("_weight",))
        targets = [by_flat_name[flat + suffix] for suffix in suffixes if flat + suffix in by_flat_name]
        block = re.match(r"blocks_(\d+)", flat)
        if role and targets:
            change = changes.setdefault(targets[0], peft.change(module))
            first = change.keys.setdefault("diff" if role in _DIFF_SUFFIXES else role, key)
            if first != key:
                raise UserError(f'lora "{path.name}" holds both "{first}" and "{key}". Use a file with one adapter.')
        elif role and block and int(block[1]) >= config.layers:
            missing_blocks.append(int(block[1]))
        elif role and _IMAGE_BRANCH.search(flat):
            skipped["for an image branch that this model lacks"].append(key)
        else:
            skipped["that match nothing in this model"].append(key)

    lora_shapes = {key: entry.shape for key, entry in header.entries.items()}
    for name, change in list(changes.items()):
        made_for = _mismatched_shape(path, change, lora_shapes, shapes[name])
        if not made_for:
            continue
        # T2V and I2V models of one size share LoRAs, although their input channels differ.
        if name.endswith("patch_embedding.weight") and made_for[0] == config.dim:
            skipped["for other input channels"].extend(changes.pop(name).keys.values())
        else:
            difference = _other_width(config, changes, lora_shapes) or f'"{name}" of {list(made_for)}'
            raise _other_model(path, difference, config)
    if missing_blocks:
        raise _other_model(path, f"at least {max(missing_blocks) + 1} blocks", config)
    if not changes:
        example = f' (its first key is "{next(iter(lora_shapes))}")' if lora_shapes else ""
        raise UserError(f'lora "{path.name}" changes nothing in this model{example}. Use a LoRA that was made for it.')
    if not skipped:
        return changes, ()
    counts = "; ".join(f'{len(keys)} {reason} (first: "{min(keys)}")' for reason, keys in skipped.items())
    return changes, (f'lora "{path.name}" is applied without some of its tensors: {counts}.',)


def _mismatched_shape(
    path: Path, change: Change, lora_shapes: Shapes, target: tuple[int, ...]
) -> tuple[int, ...] | None:
    """The shape of the tensor that a change was made for, or None if it fits the target's."""
    down, up, alpha, diff = (lora_shapes.get(change.keys.get(role, "")) for role in ("down", "up", "alpha", "diff"))
    made_for = []
    is_diff_alone = diff is not None and down is None and up is None
    if not is_diff_alone:
        if not down or not up or not _are_factors(down, up) or prod(alpha or ()) != 1:
            key = min(change.keys.values())
            raise UserError(f'lora "{path.name}" is damaged: "{key}" has no fitting partner. Download it again.')
        made_for.append((up[0], *down[1:]))
    if diff is not None:
        made_for.append(diff or (1,))
    is_matrix = len(target) > 1 and target[0] > 1
    if down and not is_matrix:
        return made_for[0]
    for shape in made_for:
        if prod(shape) != prod(target) or (is_matrix and shape[0] != target[0]):
            return shape
    return None


def _are_factors(down: tuple[int, ...], up: tuple[int, ...]) -> bool:
    """Whether `up @ down` can be formed from tensors of these shapes."""
    return len(down) > 1 and len(up) > 1 and prod(up[1:]) == down[0] > 0


def _other_width(config: TransformerConfig, changes: dict[str, Change], lora_shapes: Shapes) -> str | None:
    """For an error: the width of the model that the LoRA was made for, if its attention layers show another."""
    for name, change in changes.items():
        down = lora_shapes.get(change.keys.get("down", ""))
        if down and re.search(r"_attn\.[qkvo]\.weight", name):
            return None if down[-1] == config.dim else f"width {down[-1]}"
    return None


def _other_model(path: Path, difference: str, config: TransformerConfig) -> UserError:
    return UserError(
        f'lora "{path.name}" is for a model with {difference}, but this one has width {config.dim} and {config.layers} '
        "blocks. Choose the model size that it was made for, or remove the LoRA."
    )
