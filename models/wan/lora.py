"""Matches a LoRA's keys to the tensors of a Wan transformer. Only the header is read, and torch is not needed."""

import re
from collections import Counter, defaultdict
from contextlib import suppress
from math import prod
from pathlib import Path

from models.family import LoraInfo
from models.wan.config import TransformerConfig
from models.wan.names import flat_name
from shared.errors import UserError
from shared.memo import remembered
from shared.weights.header import Shapes, read_header
from shared.weights.lora_keys import Change, PeftConfig, split_key
from shared.weights.lora_shapes import BrokenChange, Roles, made_for, stored_bytes, working_bytes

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
    changes, left_out = _match(path, config)
    lora_shapes = {key: entry.shape for key, entry in read_header(path).entries.items()}
    shapes = config.shapes()
    bytes_by_block = Counter[str]()
    working = 0
    for name, change in changes.items():
        if block := re.match(r"(vace_)?blocks\.\d+", name):
            roles = _roles(change, lora_shapes)
            bytes_by_block[block[0]] += stored_bytes(roles, shapes[name])
            working = max(working, working_bytes(roles, shapes[name]))
    return LoraInfo(_notices(path, left_out), max(bytes_by_block.values(), default=0), working, left_out)


def match_lora(path: Path, config: TransformerConfig) -> tuple[dict[str, Change], tuple[str, ...]]:
    """The LoRA's change to each tensor, by the tensor's name, and a notice that counts the keys left out.

    Raises `UserError` if the LoRA is damaged or was made for another model.
    """
    changes, left_out = _match(path, config)
    return changes, _notices(path, left_out)


def _notices(path: Path, left_out: str) -> tuple[str, ...]:
    return (f'lora "{path.name}" is applied without some of its tensors: {left_out}.',) if left_out else ()


def _match(path: Path, config: TransformerConfig) -> tuple[dict[str, Change], str]:
    """The LoRA's change to each tensor, and the keys that are left out, counted in words."""
    header = read_header(path)
    shapes = config.shapes()
    # An underscore in a LoRA's key may stand for a dot, so keys are compared with the model's names written that way.
    by_flat_name = {name.replace(".", "_"): name for name in shapes if ".proj_l." not in name}  # it takes no LoRA
    peft = PeftConfig(path, header)
    changes: dict[str, Change] = {}
    skipped: dict[str, list[str]] = defaultdict(list)  # keys, by the reason for leaving them out
    missing_blocks = []
    for key, entry in header.entries.items():
        module, role = split_key(path, key, entry)
        flat = flat_name(_PREFIX.sub("", module))
        suffixes = _DIFF_SUFFIXES.get(role or "", ("_weight",))
        targets = [by_flat_name[flat + suffix] for suffix in suffixes if flat + suffix in by_flat_name]
        if re.match(r"transformer_[12]_", flat):
            raise UserError(
                f'lora "{path.name}" names its experts in its keys ("{key}"), which Reelwright does not read. '
                "Use the _high_noise and _low_noise files that ai-toolkit saves with split_multistage_loras."
            )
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
        misfit = _mismatched_shape(path, change, lora_shapes, shapes[name])
        if not misfit:
            continue
        # T2V and I2V models of one size share LoRAs, although their input channels differ.
        if name.endswith("patch_embedding.weight") and misfit[0] == config.dim:
            skipped["for other input channels"].extend(changes.pop(name).keys.values())
        else:
            difference = _other_width(config, changes, lora_shapes) or f'"{name}" of {list(misfit)}'
            raise _other_model(path, difference, config)
    if missing_blocks:
        raise _other_model(path, f"at least {max(missing_blocks) + 1} blocks", config)
    if not changes:
        example = f' (its first key is "{next(iter(lora_shapes))}")' if lora_shapes else ""
        raise UserError(f'lora "{path.name}" changes nothing in this model{example}. Use a LoRA that was made for it.')
    counts = "; ".join(f'{len(keys)} {reason} (first: "{min(keys)}")' for reason, keys in skipped.items())
    return changes, counts


def _mismatched_shape(
    path: Path, change: Change, lora_shapes: Shapes, target: tuple[int, ...]
) -> tuple[int, ...] | None:
    """The shape of the tensor that a change was made for, or None if it fits the target's."""
    roles = _roles(change, lora_shapes)
    try:
        shapes = made_for(roles)
    except BrokenChange as error:
        key = min(change.keys.values())
        raise UserError(f'lora "{path.name}" is damaged: "{key}" has no fitting partner. Download it again.') from error
    is_matrix = len(target) > 1 and target[0] > 1
    if shapes and not is_matrix:
        return shapes[0]
    if "diff" in roles:
        shapes.append(roles["diff"] or (1,))
    for shape in shapes:
        if prod(shape) != prod(target) or (is_matrix and shape[0] != target[0]):
            return shape
    return None


def _roles(change: Change, lora_shapes: Shapes) -> Roles:
    return {role: lora_shapes[key] for role, key in change.keys.items()}


def _other_width(config: TransformerConfig, changes: dict[str, Change], lora_shapes: Shapes) -> str | None:
    """For an error: the width of the model that the LoRA was made for, if its attention layers show another."""
    for name, change in changes.items():
        if re.search(r"_attn\.[qkvo]\.weight", name):
            with suppress(BrokenChange):
                for _, width in made_for(_roles(change, lora_shapes)):
                    return None if width == config.dim else f"width {width}"
    return None


def _other_model(path: Path, difference: str, config: TransformerConfig) -> UserError:
    return UserError(
        f'lora "{path.name}" is for a model with {difference}, but this one has width {config.dim} and {config.layers} '
        "blocks. Choose the model size that it was made for, or remove the LoRA."
    )
