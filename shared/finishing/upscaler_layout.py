"""The kinds of upscaling network: how to recognise a file, and what a frame costs. Imports no torch."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from math import isqrt, prod
from pathlib import Path
from typing import NamedTuple, TypeVar

from shared.errors import UserError, how_to_install
from shared.finishing.resizing import Size, needed_region
from shared.finishing.tiles import Tiling
from shared.weights.containers import read_container
from shared.weights.header import Shapes

T = TypeVar("T")

ADVICE = "Use a Real-ESRGAN file, such as RealESRGAN_x4plus.safetensors."
_FLOATS = {"F64", "F32", "F16", "BF16"}
_MOST_PARAMETERS = 500_000_000  # a larger file is some other model, and is not worth loading to find that out
_MOST_VALUES = 2**31 - 1  # in a tile's tensors, since some CUDA kernels index with 32 bits


class Cost(NamedTuple):
    """What one frame takes."""

    tile: Size  # the largest, with its context
    tiles: int
    peak_bytes: int  # of weights and tensors on the device. cuDNN takes its workspace from what is left
    operations: int  # floating-point


class UpscalerLayout(ABC):
    """The shape of an upscaling network. A "pixel" here is one of its input's."""

    needs_spandrel = False

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def scale(self) -> int: ...

    @property
    @abstractmethod
    def tiling(self) -> Tiling: ...

    @property
    @abstractmethod
    def parameters(self) -> int: ...

    @property
    @abstractmethod
    def values_per_pixel(self) -> int:
        """The most values that its tensors hold at once."""

    @property
    def operations_per_pixel(self) -> int:
        """A multiplication and an addition for each weight, if every layer runs at the input's size."""
        return 2 * self.parameters

    def cost(self, source: Size, size: Size, budget: int, half: bool) -> Cost:
        """The cost of bringing a frame to `size` within `budget` bytes. `half` is true on CUDA.

        The peak exceeds the budget only if even the smallest tiles do not fit.
        """
        tiles = self.tiling.split(source, needed_region(source, size), self.most_pixels(budget, half))
        largest = max(tiles, key=lambda tile: tile.pixels)
        peak = self._weight_bytes(half) + largest.pixels * self._bytes_per_pixel(half)
        operations = self.operations_per_pixel * sum(tile.pixels for tile in tiles)
        return Cost(largest.window.size, len(tiles), peak, operations)

    def most_pixels(self, budget: int, half: bool) -> int:
        """The area of the largest tile that fits in `budget` bytes beside the weights."""
        fitting = (budget - self._weight_bytes(half)) // self._bytes_per_pixel(half)
        return min(fitting, _MOST_VALUES // self.values_per_pixel)

    def _weight_bytes(self, half: bool) -> int:
        return self.parameters * (2 if half else 4)

    def _bytes_per_pixel(self, half: bool) -> int:
        item_bytes = 2 if half else 4
        rounding = 3 * self.scale**2 * (item_bytes + 4 + 1)  # the result as it comes, in fp32, and as bytes
        return 3 * item_bytes + max(self.values_per_pixel * item_bytes, rounding)


@dataclass(frozen=True)
class RrdbLayout(UpscalerLayout):
    """ESRGAN's network of residual-in-residual dense blocks."""

    blocks: int = 23
    width: int = 64
    growth: int = 32  # channels that each layer of a dense block appends
    unshuffle: int = 1  # the side of the squares of pixels that it first folds into channels
    doublings: int = 2

    @property
    def name(self) -> str:
        return f"ESRGAN {self.scale}x, {self.blocks} blocks"

    @property
    def scale(self) -> int:
        return 2**self.doublings // self.unshuffle

    @property
    def tiling(self) -> Tiling:
        # In theory it sees 15 pixels further with each block, but trained weights make little use of that.
        # With 32 pixels, x4plus's smallest tiles of a photo were only 44 dB from the whole.
        return Tiling(context=64 * self.unshuffle, multiple=self.unshuffle)

    @property
    def parameters(self) -> int:
        return sum(map(prod, self.shapes().values()))

    @property
    def values_per_pixel(self) -> int:
        dense_block = 5 * self.width + 8 * self.growth  # three residuals, and its channels before and after a join
        enlarged = 2 * self.width * 4**self.doublings  # a layer's input and output
        return max(dense_block, enlarged) // self.unshuffle**2

    @property
    def operations_per_pixel(self) -> int:
        areas = {f"conv_up{step}.weight": 4**step for step in range(1, self.doublings + 1)}
        areas |= dict.fromkeys(["conv_hr.weight", "conv_last.weight"], 4**self.doublings)
        products = sum(prod(shape) * areas.get(name, 1) for name, shape in self.shapes().items() if len(shape) == 4)
        return 2 * products // self.unshuffle**2

    def shapes(self) -> Shapes:
        """The shape of every tensor, by the names that `network_tensors` gives."""
        shapes = _conv("conv_first", 3 * self.unshuffle**2, self.width)
        for block in range(self.blocks):
            for dense in (1, 2, 3):
                for layer in range(5):
                    inputs = self.width + layer * self.growth
                    outputs = self.growth if layer < 4 else self.width
                    shapes |= _conv(f"body.{block}.rdb{dense}.conv{layer + 1}", inputs, outputs)
        for name in ("conv_body", *(f"conv_up{step + 1}" for step in range(self.doublings)), "conv_hr"):
            shapes |= _conv(name, self.width, self.width)
        return shapes | _conv("conv_last", self.width, 3)


@dataclass(frozen=True)
class CompactLayout(UpscalerLayout):
    """Real-ESRGAN's small network (SRVGGNetCompact): a plain stack of convolutions, then a pixel shuffle."""

    convolutions: int = 18
    width: int = 64
    shuffle: int = 4

    @property
    def name(self) -> str:
        return f"Real-ESRGAN Compact {self.scale}x, {self.convolutions} layers"

    @property
    def scale(self) -> int:
        return self.shuffle

    @property
    def tiling(self) -> Tiling:
        return Tiling(context=self.convolutions)  # all that it can see

    @property
    def parameters(self) -> int:
        return sum(map(prod, self.shapes().values()))

    @property
    def values_per_pixel(self) -> int:
        return 2 * max(self.width, 3 * self.scale**2)

    def shapes(self) -> Shapes:
        """The shape of every tensor. Convolutions have the even numbers, and PReLUs the odd ones."""
        shapes: Shapes = {}
        last = self.convolutions - 1
        for layer in range(last):
            shapes |= _conv(f"body.{2 * layer}", self.width if layer else 3, self.width)
            shapes[f"body.{2 * layer + 1}.weight"] = (self.width,)
        return shapes | _conv(f"body.{2 * last}", self.width, 3 * self.scale**2)


@dataclass(frozen=True)
class SpandrelLayout(UpscalerLayout):
    """Any other network. A header tells little about it, so its costs are guesses, which halving the tiles corrects."""

    stored_values: int
    enlargement: int = 4  # known only once it is loaded
    needs_spandrel = True

    @property
    def name(self) -> str:
        return "an upscaler run by spandrel"

    @property
    def scale(self) -> int:
        return self.enlargement

    @property
    def tiling(self) -> Tiling:
        return Tiling(context=32, multiple=16)  # transformers attend within windows, mostly of 8 or 16 pixels

    @property
    def parameters(self) -> int:
        return self.stored_values

    @property
    def values_per_pixel(self) -> int:
        return 4096  # twice ESRGAN's


X4PLUS = RrdbLayout()


def read_upscaler_layout(file: Path) -> UpscalerLayout:
    """Recognises an upscaler by its header. A file that is not Real-ESRGAN's is refused unless spandrel is there."""
    entries = network_tensors(read_container(file).entries)
    shapes = {name: entry.shape for name, entry in entries.items()}
    for layout in (_nearest_rrdb(shapes), _nearest_compact(shapes)):
        if layout and layout.scale >= 1 and layout.shapes() == shapes:
            if quantised := {entry.type for entry in entries.values()} - _FLOATS:
                raise UserError(
                    f'"{file}" is stored as {min(quantised)}, which is too coarse. Use an fp32 or fp16 file.'
                )
            return layout

    parameters = sum(map(prod, shapes.values()))
    if parameters > _MOST_PARAMETERS or not any(len(shape) == 4 for shape in shapes.values()):
        raise UserError(f'"{file}" is not an upscaler. {ADVICE}')
    if missing := [package for package in ("spandrel", "torchvision") if not find_spec(package)]:
        raise UserError(
            f'"{file}" is not one of Real-ESRGAN\'s networks, and other upscalers need {" and ".join(missing)}. '
            f"{how_to_install_spandrel()} Or use a Real-ESRGAN file, such as RealESRGAN_x4plus.safetensors."
        )
    return SpandrelLayout(parameters)


def how_to_install_spandrel() -> str:
    return (
        "First install the torchvision that matches your build of torch (see pytorch.org), or pip may replace torch. "
        f"{how_to_install('spandrel')}."
    )


def network_tensors(stored: Mapping[str, T]) -> dict[str, T]:
    """A file's entries under Real-ESRGAN's names, if it has those of ESRGAN (`model.1.sub.`) or BSRGAN."""
    tensors = {name.removeprefix("module."): tensor for name, tensor in stored.items()}
    renames = {
        r"^(?:model\.1\.sub|RRDB_trunk)\.(\d+)\.RDB(\d)\.(conv\d)(?:\.0)?\.": r"body.\1.rdb\2.\3.",
        r"^(model\.1\.sub\.\d+|trunk_conv)\.": "conv_body.",
        r"^upconv(\d)\.": r"conv_up\1.",
        r"^HRconv\.": "conv_hr.",
    }
    # ESRGAN numbers its layers in one sequence, whose length depends on the scale.
    numbers = sorted(int(found[1]) for name in tensors if (found := re.fullmatch(r"model\.(\d{1,2})\.weight", name)))
    if len(numbers) >= 3:
        layers = ["conv_first", *(f"conv_up{step}" for step in range(1, len(numbers) - 2)), "conv_hr", "conv_last"]
        renames |= {rf"^model\.{number}\.": f"{layer}." for number, layer in zip(numbers, layers, strict=True)}

    def renamed(name: str) -> str:
        for old, new in renames.items():
            name = re.sub(old, new, name)
        return name

    return {renamed(name): tensor for name, tensor in tensors.items()}


def _nearest_rrdb(shapes: Shapes) -> RrdbLayout | None:
    """The only RRDB layout that these tensors could be."""
    first, dense = shapes.get("conv_first.weight", ()), shapes.get("body.0.rdb1.conv1.weight", ())
    if len(first) != 4 or len(dense) != 4 or first[1] not in (3, 12, 48):
        return None
    blocks = sum(name.endswith(".rdb1.conv1.weight") for name in shapes)
    doublings = sum(bool(re.fullmatch(r"conv_up\d\.weight", name)) for name in shapes)
    return RrdbLayout(blocks, width=first[0], growth=dense[0], unshuffle=isqrt(first[1] // 3), doublings=doublings)


def _nearest_compact(shapes: Shapes) -> CompactLayout | None:
    """The only Compact layout that these tensors could be."""
    convolutions = sum(len(shape) == 4 for shape in shapes.values())
    first, last = shapes.get("body.0.weight"), shapes.get(f"body.{2 * convolutions - 2}.weight")
    if not first or not last or convolutions < 2:
        return None
    return CompactLayout(convolutions, width=first[0], shuffle=isqrt(last[0] // 3))


def _conv(name: str, inputs: int, outputs: int) -> Shapes:
    return {f"{name}.weight": (outputs, inputs, 3, 3), f"{name}.bias": (outputs,)}
