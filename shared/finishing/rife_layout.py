"""RIFE's versions: how to recognise a file, and what a frame costs. Imports no torch."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import TypeVar

from shared.errors import UserError
from shared.weights.containers import read_container
from shared.weights.header import Shapes, differences

T = TypeVar("T")

RESIDUAL_LAYERS = 8  # in each block
_FEATURE_WIDTH = 16  # of the encoder's hidden layers
_FLOATS = {"F64", "F32", "F16", "BF16"}
_ADVICE = "Use RIFE 4.26, 4.25, 4.9 or 4.7, such as rife_v4.26.safetensors."


@dataclass(frozen=True)
class RifeLayout:
    """The shape of one version of the network. Each block refines the flow, at a finer scale than the one before."""

    name: str
    widths: tuple[int, ...]  # of each block
    scales: tuple[int, ...]  # by how much each block shrinks its input
    features: int = 4  # channels that the encoder adds to a frame
    carry: int = 8  # channels that a block hands to the next, besides the flow and the mask
    deep_encoder: bool = True

    def padded(self, size: tuple[int, int]) -> tuple[int, int]:
        """The size at which a frame runs: one that the coarsest block can shrink evenly."""
        multiple = max(64, 4 * self.scales[0])
        width, height = size
        return width + -width % multiple, height + -height % multiple

    def shapes(self) -> Shapes:
        """The shape of every tensor, by the names that `network_tensors` gives."""
        shapes: Shapes = {}

        def conv(name: str, inputs: int, outputs: int) -> None:
            shapes.update({f"{name}.weight": (outputs, inputs, 3, 3), f"{name}.bias": (outputs,)})

        def deconv(name: str, inputs: int, outputs: int) -> None:
            shapes.update({f"{name}.weight": (inputs, outputs, 4, 4), f"{name}.bias": (outputs,)})

        if self.deep_encoder:
            conv("encode.cnn0", 3, _FEATURE_WIDTH)
            conv("encode.cnn1", _FEATURE_WIDTH, _FEATURE_WIDTH)
            conv("encode.cnn2", _FEATURE_WIDTH, _FEATURE_WIDTH)
            deconv("encode.cnn3", _FEATURE_WIDTH, self.features)
        else:
            conv("encode.0", 3, _FEATURE_WIDTH)
            deconv("encode.1", _FEATURE_WIDTH, self.features)
        for block, width in enumerate(self.widths):
            conv(f"block{block}.conv0.0.0", self._block_inputs(block), width // 2)
            conv(f"block{block}.conv0.1.0", width // 2, width)
            for layer in range(RESIDUAL_LAYERS):
                conv(f"block{block}.convblock.{layer}.conv", width, width)
                shapes[f"block{block}.convblock.{layer}.beta"] = (1, width, 1, 1)
            deconv(f"block{block}.lastconv.0", width, 4 * self._block_outputs)
        return shapes

    def peak_bytes(self, size: tuple[int, int], half: bool) -> int:
        """The most device memory that the weights and tensors take at once. `half` is true on CUDA.

        The peak comes as the last block, which runs at full size, starts. cuDNN's workspace is not counted.
        """
        item_bytes = 2 if half else 4
        frame = 3 + self.features
        fp32_channels = 2 * frame + 2 * 4  # the two encoded frames; the flow and its last change
        channels = self._block_outputs + 2 * self._block_inputs(1)  # the last output; the input in parts, and joined
        bytes_a_pixel = 4 * fp32_channels + item_bytes * channels
        weights = item_bytes * sum(prod(shape) for shape in self.shapes().values())
        return weights + bytes_a_pixel * prod(self.padded(size))

    def operations(self, size: tuple[int, int]) -> int:
        """The floating-point operations in the blocks' convolutions, for one new frame."""
        pixels = prod(self.padded(size))
        total = 0
        for name, shape in self.shapes().items():
            if block := re.match(r"block(\d)\..*weight", name):
                stride = self.scales[int(block[1])] * (2 if ".conv0.0." in name else 4)
                total += 2 * prod(shape) * pixels // stride**2
        return total

    def _block_inputs(self, block: int) -> int:
        frames_and_time = 2 * (3 + self.features) + 1
        return frames_and_time if block == 0 else frames_and_time + 1 + self.carry + 4  # with the mask and the flow

    @property
    def _block_outputs(self) -> int:
        return 4 + 1 + (self.carry or 1)  # the flow, the mask, and the carry or one unused channel


# Versions that share a layout cannot be told apart, and need not be.
RIFE_4_26 = RifeLayout("RIFE 4.25 or 4.26", (192, 128, 96, 64, 32), (16, 8, 4, 2, 1))
LAYOUTS = (
    RIFE_4_26,
    RifeLayout("RIFE 4.26 heavy", (192, 128, 96, 64, 32), (16, 8, 4, 2, 1), features=16),
    RifeLayout("RIFE 4.25 heavy", (384, 256, 192, 128, 64), (16, 8, 4, 2, 1)),
    RifeLayout("RIFE 4.25 lite", (192, 128, 96, 64, 24), (32, 16, 8, 4, 1)),
    RifeLayout("RIFE 4.7 to 4.9", (192, 128, 96, 64), (8, 4, 2, 1), carry=0, deep_encoder=False),
)


def network_tensors(stored: Mapping[str, T]) -> dict[str, T]:
    """A file's entries under the authors' plain names, without those that only training uses."""
    tensors = {}
    for name, tensor in stored.items():
        name = re.sub(r"^(module\.|flownet\.)+", "", name)
        name = re.sub(r"^blocks\.", "block", name)  # ComfyUI's
        if not name.startswith(("teacher.", "caltime.")):
            tensors[name] = tensor
    return tensors


def read_rife_layout(file: Path) -> RifeLayout:
    """Recognises a RIFE file by its header. Any other file is refused."""
    if file.suffix.lower() == ".zip":
        raise UserError(f'"{file}" is an archive. Unpack it, and use the flownet.pkl inside.')
    entries = network_tensors(read_container(file).entries)
    shapes = {name: entry.shape for name, entry in entries.items()}
    if not any(name.startswith("block0.conv0.") for name in shapes):
        raise UserError(f'"{file}" is not a RIFE model. {_ADVICE}')
    nearest = min(LAYOUTS, key=lambda layout: len(shapes.items() ^ layout.shapes().items()))
    if shapes != nearest.shapes():
        raise UserError(
            f'"{file}" is a version of RIFE that Reelwright does not run. Beside {nearest.name}, its tensors are: '
            f"{differences(shapes, nearest.shapes()) or 'reshaped'}. {_ADVICE}"
        )
    if quantised := {entry.type for entry in entries.values()} - _FLOATS:
        raise UserError(f'"{file}" stores RIFE as {min(quantised)}, which is too coarse. Use an fp32 or fp16 file.')
    return nearest
