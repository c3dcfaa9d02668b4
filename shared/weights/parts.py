"""Describes how a file stores one tensor of the model. Needs no torch."""

from dataclasses import dataclass, field
from itertools import accumulate
from math import prod
from operator import mul
from pathlib import Path
from typing import NamedTuple

from shared.errors import UserError
from shared.weights.containers import TensorInfo


@dataclass(frozen=True)
class Parts:
    """The tensors of a file that together make one tensor of the model."""

    data: str  # the file's name for the tensor that holds the values
    entry: TensorInfo  # the type of its numbers or the name of its packing, and its shape when unpacked
    companions: dict[str, str] = field(default_factory=dict)  # our name for each scale or table -> the file's
    rotation: int = 1  # the size of the groups of inputs that are rotated


class Cut(NamedTuple):
    """One of several matrices of equal shape whose rows a file stores in one tensor."""

    number: int
    parts: int
    run: int | None = None  # the matrices take turns after this many rows; None if each is stored whole

    def shape(self, fused: tuple[int, ...]) -> tuple[int, ...]:
        """Its shape. If the fused one cannot be cut evenly, that is returned, and then fails a check of shapes."""
        if not fused or fused[0] % (self.parts * (self.run or 1)):
            return fused
        shape = fused[0] // self.parts, *fused[1:]
        return PaddedShape.of(shape, fused.padding) if isinstance(fused, PaddedShape) else shape


class Piece(NamedTuple):
    """A model's name for a tensor or a module, and which rows it is of the one that a file stores."""

    name: str
    cut: Cut | None = None  # None for all of them

    def shape(self, stored: tuple[int, ...]) -> tuple[int, ...]:
        return self.cut.shape(stored) if self.cut else stored


class PaddedShape(tuple[int, ...]):
    """The shape of a matrix that was padded to a multiple of `padding`. Only the model knows the true one."""

    padding: int

    @classmethod
    def of(cls, shape: tuple[int, ...], padding: int) -> "PaddedShape":
        padded = cls(shape)
        padded.padding = padding
        return padded


class GgufShape(tuple[int, ...]):
    """The shape of a tensor in a GGUF file, whose converter may have reshaped it."""

    def is_reshape_of(self, shape: tuple[int, ...]) -> bool:
        """Whether it is `shape` with neighbouring axes merged, or cut into the rows of 256 that the K types need.

        An equal number of values is not enough: a transposed matrix has that too, with its values in another order.
        """
        if prod(self) != prod(shape):
            return False
        if self[1:] == (256,) and shape[0] != 256:  # with 256 rows, this could be the transpose
            return True
        return set(accumulate(self, mul)) <= set(accumulate(shape, mul))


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
