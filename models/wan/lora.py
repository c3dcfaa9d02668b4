"""Which tensors of a Wan transformer a LoRA changes, from its header alone and without torch."""

import re
from collections import Counter
from math import prod
from pathlib import Path

from models.family import LoraInfo
from models.wan.config import TransformerConfig
from models.wan.names import flat_name
from shared.errors import UserError
from shared.memo import remembered
from shared.weights.header import Shapes, read_header
from shared.weights.lora_keys import RANK_MULTIPLE, Change, PeftConfig, split_key

_PREFIX = re.compile(
    r"^((base_model|model|diffusion_model|transformer|pipe|dit)\.)*(lora_unet_+|lora_transformer_|lycoris_)?"
)
_LEAVES = {"diff_b": ("_bias",), "diff_m": ("_modulation",), "diff": ("_weight", "")}
_IMAGE_BRANCH = re.compile(r"img_emb|[kv]_img")


@remembered
def inspect_lora(path: Path, config: TransformerConfig) -> LoraInfo:
    changes, notices = match_lora(path, config)
    entries, shapes, sizes = read_header(path).entries, config.shapes(), Counter[str]()
    for name, change in changes.items():
        if not (block := re.match(r"(vace_)?blocks\.\d+", name)):
            continue
        if len(shape := shapes[name]) == 2:
            rank = entries[change.keys["down"]].shape[0] if "down" in change.keys else 0
            rank += min(shape) if "diff" in change.keys else 0
            sizes[block[0]] += (rank + -rank % RANK_MULTIPLE) * (2 * sum(shape) + 4) + 768
        else:
            sizes[block[0]] += 4 * prod(shape) + 256
    return LoraInfo(notices, max(sizes.values(), default=0))


def match_lora(path: Path, config: TransformerConfig) -> tuple[dict[str, Change], tuple[str, ...]]:
    """The change to each tensor, and a notice that counts every key left out."""
    header, shapes = read_header(path), config.shapes()
    # Underscored names are ambiguous, so all are looked up among the model's own.
    targets, peft = {name.replace(".", "_"): name for name in shapes}, PeftConfig(path, header)
    changes: dict[str, Change] = {}
    skipped: dict[str, list[str]] = {}
    later_blocks = []
    for key, entry in header.entries.items():
        module, role = split_key(path, key, entry)
        flat = flat_name(_PREFIX.sub("", module))
        names = [targets[flat + leaf] for leaf in _LEAVES.get(role or "", ("_weight",)) if flat + leaf in targets]
        if role and names:
            keys = changes.setdefault(names[0], peft.change(module)).keys
            if (other := keys.setdefault("diff" if role in _LEAVES else role, key)) != key:
                raise UserError(f'lora "{path.name}" holds both "{other}" and "{key}". Use a file with one adapter.')
        elif role and (block := re.match(r"blocks_(\d+)", flat)) and int(block[1]) >= config.layers:
            later_blocks.append(int(block[1]))
        else:
            image = role and _IMAGE_BRANCH.search(flat)
            reason = "for an image branch that this model lacks" if image else "that match nothing in this model"
            skipped.setdefault(reason, []).append(key)
    found = {key: entry.shape for key, entry in header.entries.items()}
    for name, change in list(changes.items()):
        if misfit := _misfit(path, change, found, shapes[name]):
            if name.endswith("patch_embedding.weight") and misfit[0] == config.dim:
                skipped.setdefault("for other input channels", []).extend(changes.pop(name).keys.values())
            else:
                raise _other_model(path, _width(config, changes, found) or f'"{name}" of {list(misfit)}', config)
    if later_blocks:
        raise _other_model(path, f"at least {max(later_blocks) + 1} blocks", config)
    if not changes:
        first = f' (its first key is "{next(iter(found))}")' if found else ""
        raise UserError(f'lora "{path.name}" changes nothing in this model{first}. Use a LoRA that was made for it.')
    counts = "; ".join(f'{len(keys)} {reason} (first: "{min(keys)}")' for reason, keys in skipped.items())
    return changes, (f'lora "{path.name}" is applied without some of its tensors: {counts}.',) if counts else ()


def _misfit(path: Path, change: Change, found: Shapes, target: tuple[int, ...]) -> tuple[int, ...] | None:
    """The shape that a change was made for, if that is not the target's."""
    down, up, alpha, diff = (found.get(change.keys.get(role, "")) for role in ("down", "up", "alpha", "diff"))
    made_for = []
    if down is not None or up is not None or diff is None:
        paired = down and up and min(len(down), len(up)) > 1 and prod(up[1:]) == down[0] > 0
        if not (down and up and paired) or prod(alpha or ()) != 1:
            key = min(change.keys.values())
            raise UserError(f'lora "{path.name}" is damaged: "{key}" has no fitting partner. Download it again.')
        made_for.append((up[0], *down[1:]))
    if diff is not None:
        made_for.append(diff or (1,))
    is_matrix = len(target) > 1 and target[0] > 1
    if not is_matrix and down:
        return made_for[0]
    misfits = (s for s in made_for if prod(s) != prod(target) or (is_matrix and s[0] != target[0]))
    return next(misfits, None)


def _width(config: TransformerConfig, changes: dict[str, Change], found: Shapes) -> str | None:
    for name, change in changes.items():
        if re.search(r"_attn\.[qkvo]\.weight", name) and (down := found.get(change.keys.get("down", ""))):
            return None if down[-1] == config.dim else f"width {down[-1]}"
    return None


def _other_model(path: Path, trait: str, config: TransformerConfig) -> UserError:
    return UserError(
        f'lora "{path.name}" is for a model with {trait}, but this one has width {config.dim} and {config.layers} '
        "blocks. Choose the model size that it was made for, or remove the LoRA."
    )
