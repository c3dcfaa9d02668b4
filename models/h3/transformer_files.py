"""What an H3 transformer's file or folder holds, from its header and its name. Needs no torch."""

import re
from pathlib import Path

from models.h3.config import TimePath, TransformerConfig
from models.h3.names import tensor_pieces
from shared.errors import UserError
from shared.memo import remembered
from shared.weights.containers import Header
from shared.weights.header import Shapes, read_header, read_shapes

STACKED, INTERLEAVED = "stacked", "interleaved"  # the two orders of the rows of a fused QKV
# Other families have a token refiner too, but not with these names.
_SIGNATURE = re.compile(r"token_refiner\.(blocks\.0\.attn\.qkv_proj|refiner_blocks\.0\.attn\.to_q)\.weight")
_AUDIO_INPUT = re.compile(r"(^|\.)(audio_patch_proj|audio_proj_in)\.weight")
_PUBLISHED_PRUNED = TimePath(width=8, table_rows=1025)
_WANGP_NAME = re.compile(r"MiniMax-H3-FL2VA(-pruned_rank\d+)?_(bf16|int8_convrot)")


def holds_transformer(header: Header) -> bool:
    return any(map(_SIGNATURE.search, header.entries)) and any(map(_AUDIO_INPUT.search, header.entries))


@remembered
def transformer_shapes(path: Path) -> Shapes:
    """The shape of each tensor, under the names of `config.py`. Refuses the kinds of H3 that cannot be run."""
    stored = read_shapes(path)
    refuse_other_kinds(f'"{path}"', stored)
    shapes = {piece.name: piece.shape(shape) for name, shape in stored.items() for piece in tensor_pieces(name)}
    if _has_stacked_heads(shapes):
        raise _pdd_refusal(f'"{path}"')
    return shapes


def read_config(path: Path) -> TransformerConfig:
    """A transformer's dimensions. Raises `UserError` unless it is a whole H3 for text and keyframes."""
    if not holds_transformer(read_header(path)):
        raise UserError(f'"{path}" is not a MiniMax H3 transformer. Choose the file that holds the diffusion model.')
    # The two checkpoints have equal shapes, so only a name tells them apart.
    name = f"{path.parent.name}/{path.name}" if path.name == "transformer" else path.name
    if path.name == "transformer_ref" or re.search(r"ref2va?(?![a-z])", name.lower()):
        raise UserError(
            f'By its name, "{path}" is H3\'s Ref2VA checkpoint, which works from references. Reelwright does not run '
            "it. Use the FL2VA checkpoint, for text, a first frame and a last frame."
        )
    shapes = transformer_shapes(path)
    try:
        return TransformerConfig.from_shapes(shapes)
    except UserError as error:
        raise UserError(f'"{path}": {error} Download it again, or use another file.') from error


def read_time_path(path: Path) -> TimePath:
    """Whether the file is full or pruned, with the sizes of either."""
    return TimePath.from_shapes(transformer_shapes(path))


def expected_time_path(path: Path) -> TimePath | None:
    """As `read_time_path`. Of a file that is still to be downloaded, only a name that says "pruned" tells."""
    try:
        return read_time_path(path)
    except UserError:
        return _PUBLISHED_PRUNED if "pruned" in path.name else None


def refuse_other_kinds(what: str, shapes: Shapes) -> None:
    """Refuses a checkpoint or a LoRA that was distilled for a way of sampling that we lack."""
    if any("to_gate_compress" in name for name in shapes):
        raise UserError(
            f'{what} is FastH3\'s ("to_gate_compress"), which needs a sparse attention that Reelwright does not have '
            "for H3. For few steps, use the preset h3-turbo."
        )
    # A PDD LoRA holds whole output heads beside its factors.
    has_heads = any(
        re.search(r"(proj_out|video_out|audio_out)\.(weight|set_weight)$", name) and len(shape) == 3
        for name, shape in shapes.items()
    )
    if has_heads or any("pdd" in name for name in shapes):
        raise _pdd_refusal(what)


def stated_qkv_order(path: Path) -> str | None:
    """The order that a user has written into the file's name, or the folder's, to settle it."""
    name = (f"{path.parent.name} {path.name}" if path.is_dir() else path.name).lower()
    return next((order for order in (STACKED, INTERLEAVED) if order in name), None)


def usual_qkv_order(path: Path) -> str | None:
    """The order that published checkpoints of this kind have, or None if that is not known."""
    if not path.is_dir():
        return None if _WANGP_NAME.match(path.name) else STACKED
    header = read_header(path)
    is_as_released = all(entry.type in ("BF16", "F32") for entry in header.entries.values())
    return INTERLEAVED if is_as_released and not read_time_path(path).table_rows else None


def _has_stacked_heads(shapes: Shapes) -> bool:
    """Whether the video's output layer has several times the rows that its input layer has columns."""
    head, first = shapes.get("head.video.weight", ()), shapes.get("video_in.weight", ())
    return len(head) == len(first) == 2 and head[0] > first[1] > 0 and head[0] % first[1] == 0


def _pdd_refusal(what: str) -> UserError:
    return UserError(
        f"{what} is a PDD file, with an output head for each step, which Reelwright does not run. "
        "For few steps, use the preset h3-turbo."
    )
