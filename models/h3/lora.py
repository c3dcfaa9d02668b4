"""Matches a LoRA's keys to the tensors of an H3 transformer. Only the header is read, and torch is not needed."""

import re
from collections import Counter
from math import isfinite
from pathlib import Path
from typing import NamedTuple

from models.family import LoraInfo
from models.h3.config import TimePath, TransformerConfig
from models.h3.names import module_pieces
from models.h3.transformer_files import INTERLEAVED, refuse_other_kinds, stated_qkv_order
from shared.errors import UserError
from shared.memo import remembered
from shared.weights.containers import Header
from shared.weights.header import Shapes, read_header
from shared.weights.lora_keys import LOKR, Change, PeftConfig, split_key
from shared.weights.lora_shapes import BrokenChange, Roles, made_for, stored_bytes, working_bytes
from shared.weights.parts import Cut

# The tensors of a change whose rows are the layer's outputs.
ROW_ROLES = frozenset(["up", "diff", "hada_w1_a", "hada_w2_a", "lokr_w1", "lokr_w1_a"])
# LightX2V's first 4-step LoRA was trained with alpha 8 at rank 128, and its file does not say so.
_UNSTATED_ALPHA = 8.0
_UNSTATED_RANK = 128
_UNSTATED_NAME = re.compile(r"turbo.4step.v0\.1")
_TIME_MODULE = re.compile(r"adaln\.|^time_")


class Match(NamedTuple):
    """What a LoRA does to one of our tensors: a change to a layer of its own layout, and our rows of that."""

    change: Change
    cut: Cut | None


@remembered
def inspect_lora(path: Path, config: TransformerConfig, time: TimePath | None = None) -> LoraInfo:
    """Checks that a LoRA fits the transformer, and works out how much memory it adds to a block.

    Without `time`, which only the transformer's file shows, its changes to the modulation are not checked.
    """
    matches, notices = match_lora(path, config, time)
    lora_shapes = _shapes(read_header(path))
    block_shapes = config.block_shapes()
    bytes_by_block = Counter[str]()
    working = 0
    for name, match in matches.items():
        block = re.fullmatch(r"blocks\.(\d+)\.(.+)", name)
        if block and block[2] in block_shapes:
            roles = _roles(match, lora_shapes)
            bytes_by_block[block[1]] += stored_bytes(roles, block_shapes[block[2]])
            working = max(working, working_bytes(roles, block_shapes[block[2]]))
    return LoraInfo(notices, max(bytes_by_block.values(), default=0), working)


def match_lora(
    path: Path, config: TransformerConfig, time: TimePath | None
) -> tuple[dict[str, Match], tuple[str, ...]]:
    """The LoRA's change to each tensor, by our name for it, and notices. Raises `UserError` unless it fits whole."""
    header = read_header(path)
    lora_shapes = _shapes(header)
    refuse_other_kinds(f'lora "{path.name}"', lora_shapes)
    matches, unknown = _match_keys(path, header, config)
    if unknown or not matches:
        example = f' (such as "{min(unknown)}")' if unknown else ""
        amount = f"{len(unknown)} tensors that match nothing" if matches else "nothing that matches a layer"
        raise UserError(f'lora "{path.name}" has {amount} in MiniMax H3{example}. Use a LoRA that was made for it.')

    shapes = config.shapes(time or TimePath())
    for name, match in matches.items():
        is_timed = bool(_TIME_MODULE.search(name))
        if (time or not is_timed) and not _fits(path, match, lora_shapes, shapes.get(name)):
            raise _misfit(path, name, time if is_timed else None)
    return matches, _settle_alpha(path, header, matches)


def _match_keys(path: Path, header: Header, config: TransformerConfig) -> tuple[dict[str, Match], list[str]]:
    """The matches that the keys' names give, and the keys that give none."""
    peft = PeftConfig(path, header)
    # Of the trainers that use the original names, only DiffSynth-Studio interleaves Q, K and V, and writes `default`.
    stated = stated_qkv_order(path)
    is_interleaved = stated == INTERLEAVED if stated else _has_default_infix(header)
    matches: dict[str, Match] = {}
    unknown = []
    for key, entry in header.entries.items():
        module, role = split_key(path, key, entry)
        pieces = module_pieces(module, config.head_width if is_interleaved else None)
        if not role or role == "diff_m" or not pieces:
            unknown.append(key)
            continue
        leaf, role = ("bias", "diff") if role == "diff_b" else ("weight", role)
        for name, cut in pieces:
            change = matches.setdefault(f"{name}.{leaf}", Match(peft.change(module), cut)).change
            first = change.keys.setdefault(role, key)
            if first != key:
                raise UserError(f'lora "{path.name}" holds both "{first}" and "{key}". Use a file with one adapter.')
    return matches, unknown


def _fits(path: Path, match: Match, lora_shapes: Shapes, target: tuple[int, ...] | None) -> bool:
    """Whether a change was made for a tensor of that shape. Raises `UserError` if it is damaged or cannot be cut."""
    change, cut = match
    key = min(change.keys.values())
    if cut and change.keys.keys() & LOKR:
        outer = lora_shapes.get(change.keys.get("lokr_w1") or change.keys.get("lokr_w1_a", ""), ())
        if cut.run or cut.shape(outer) == outer:
            raise UserError(
                f'lora "{path.name}" is a LoKr whose factors mix the parts of a fused layer ("{key}"), which '
                "Reelwright does not apply to H3. Use a plain LoRA."
            )
    roles = _roles(match, lora_shapes)
    try:
        shapes = made_for(roles)
    except BrokenChange as error:
        raise UserError(f'lora "{path.name}" is damaged: "{key}" has no fitting partner. Download it again.') from error
    if "diff" in roles:
        shapes.append(roles["diff"])
    return all(shape == target for shape in shapes)


def _misfit(path: Path, name: str, time: TimePath | None) -> UserError:
    """The error for a change that does not fit. `time` is given if the tensor belongs to the modulation."""
    if time and time.table_rows:
        return UserError(
            f'lora "{path.name}" changes the modulation (AdaLN) of the full transformer, and this transformer is '
            "pruned. Use the model minimax-h3-full, or a version of the LoRA that was made for pruned files."
        )
    advice = "If it was made for a pruned file, use it with one." if time else "Use a LoRA that was made for it."
    return UserError(f'lora "{path.name}" does not fit "{name}" of this transformer. {advice}')


def _settle_alpha(path: Path, header: Header, matches: dict[str, Match]) -> tuple[str, ...]:
    """Gives the changes the alpha that the header or the file's name implies, if they have none. Returns notices."""
    changes = [match.change for match in matches.values()]
    if any("alpha" in change.keys or change.alpha is not None for change in changes):
        return ()
    ranks = {header.entries[change.keys["down"]].shape[0] for change in changes if "down" in change.keys}
    is_like_lightx2v = (
        ranks == {_UNSTATED_RANK} and _has_default_infix(header) and any(".to_q." in key for key in header.entries)
    )
    if "alpha" in header.metadata:
        alpha = _metadata_alpha(path, header)
    elif is_like_lightx2v and _UNSTATED_NAME.search(path.name.lower()):
        alpha = _UNSTATED_ALPHA
    elif is_like_lightx2v and "768p" not in path.name.lower():  # that one's alpha is its rank
        scale = _UNSTATED_ALPHA / _UNSTATED_RANK
        return (
            f'lora "{path.name}" states no alpha, so it is applied unscaled. If it is a renamed copy of LightX2V\'s '
            f"4-step v0.1, give it the strength {scale}.",
        )
    else:
        return ()
    for change in changes:
        change.alpha = alpha
    return ()


def _metadata_alpha(path: Path, header: Header) -> float:
    text = header.metadata["alpha"]
    try:
        if isfinite(alpha := float(text)):
            return alpha
    except (TypeError, ValueError):
        pass
    raise UserError(f'lora "{path.name}" gives its alpha as {text!r:.40}, which is no number. Download it again.')


def _has_default_infix(header: Header) -> bool:
    return any(key.endswith(".lora_A.default.weight") for key in header.entries)


def _roles(match: Match, lora_shapes: Shapes) -> Roles:
    """The shapes of a change's tensors, once they are cut."""
    shapes = {role: lora_shapes[key] for role, key in match.change.keys.items()}
    return {
        role: match.cut.shape(shape) if match.cut and role in ROW_ROLES else shape for role, shape in shapes.items()
    }


def _shapes(header: Header) -> Shapes:
    return {key: entry.shape for key, entry in header.entries.items()}
