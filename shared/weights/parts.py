"""Describes how a file stores one tensor of the model. Needs no torch."""

from dataclasses import dataclass, field
from pathlib import Path

from shared.errors import UserError
from shared.weights.containers import TensorInfo


@dataclass(frozen=True)
class Parts:
    """The tensors of a file that together make one tensor of the model."""

    data: str  # the file's name for the tensor that holds the values
    entry: TensorInfo  # the type of its numbers or the name of its packing, and its shape when unpacked
    companions: dict[str, str] = field(default_factory=dict)  # our name for each scale or table -> the file's
    rotation: int = 1  # the size of the groups of inputs that are rotated


class PaddedShape(tuple[int, ...]):
    """The shape of a matrix that was padded to a multiple of `padding`. Only the model knows the true one."""

    padding: int

    @classmethod
    def of(cls, shape: tuple[int, ...], padding: int) -> "PaddedShape":
        padded = cls(shape)
        padded.padding = padding
        return padded


def can_be(found: tuple[int, ...], expected: tuple[int, ...]) -> bool:
    """Whether a stored shape is the expected one, allowing for its padding."""
    if len(found) != len(expected):
        return False
    padding = found.padding if isinstance(found, PaddedShape) else 1
    return all(0 <= stored - wanted < padding for stored, wanted in zip(found, expected, strict=True))


def unknown_layout(path: Path, layout: str, name: str) -> UserError:
    """The error for a quantised format that is not supported."""
    return UserError(
        f'"{path}" holds {layout} weights ("{name}"), a layout that Reelwright does not read. '
        "Use a 16-bit, fp8, int8 or GGUF file."
    )
