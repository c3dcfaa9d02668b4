"""Where a file keeps one tensor of the model, and what it keeps beside it."""

from dataclasses import dataclass, field
from pathlib import Path

from shared.errors import UserError
from shared.weights.containers import TensorInfo


@dataclass(frozen=True)
class Parts:
    data: str
    entry: TensorInfo  # the type of its numbers or the name of its packing, and its shape when unpacked
    companions: dict[str, str] = field(default_factory=dict)  # by our name for each, the file's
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
    padding = found.padding if isinstance(found, PaddedShape) else 1
    return len(found) == len(expected) and all(0 <= a - b < padding for a, b in zip(found, expected, strict=True))


def unknown_layout(path: Path, layout: str, name: str) -> UserError:
    return UserError(
        f'"{path}" holds {layout} weights ("{name}"), a layout that Reelwright does not read. '
        "Use a 16-bit, fp8, int8 or GGUF file."
    )
