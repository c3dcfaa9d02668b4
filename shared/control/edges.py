"""Draws a frame as dark lines on white, with the network behind VACE's "scribble": Informative Drawings."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from shared.control.pixels import as_rgb
from shared.errors import UserError
from shared.weights.checkpoint import map_tensors

_BLOCKS = 3
# The layers, under their names in the file.
_FIRST = "model0.1"
_DOWN = ("model1.0", "model1.3")
_RESIDUAL = [(f"model2.{block}.conv_block.1", f"model2.{block}.conv_block.5") for block in range(_BLOCKS)]
_UP = ("model3.0", "model3.3")
_LAST = "model4.1"
_LAYERS = (_FIRST, *_DOWN, *(name for pair in _RESIDUAL for name in pair), *_UP, _LAST)


class LineDrawings:
    """The network in a PyTorch file. Call it with a frame whose sides are multiples of 4."""

    def __init__(self, file: Path, device: str) -> None:
        stored = map_tensors(file)
        if set(stored) != {f"{layer}.{kind}" for layer in _LAYERS for kind in ("weight", "bias")}:
            raise UserError(f'"{file}" is not the line-drawing network of that name. Delete it, and run again.')
        self._tensors = {name: tensor.to(device, torch.float32, copy=True) for name, tensor in stored.items()}
        self._device = device

    @torch.inference_mode()
    def __call__(self, frame: np.ndarray) -> np.ndarray:
        x = torch.tensor(frame, device=self._device).permute(2, 0, 1)[None] / 255
        x = F.instance_norm(self._mirrored_conv(x, _FIRST)).relu()
        for layer in _DOWN:
            x = F.instance_norm(F.conv2d(x, *self._weights(layer), stride=2, padding=1)).relu()
        for first, second in _RESIDUAL:
            inner = F.instance_norm(self._mirrored_conv(x, first)).relu()
            x = x + F.instance_norm(self._mirrored_conv(inner, second))
        for layer in _UP:
            x = F.conv_transpose2d(x, *self._weights(layer), stride=2, padding=1, output_padding=1)
            x = F.instance_norm(x).relu()
        brightness = self._mirrored_conv(x, _LAST).sigmoid()[0, 0]
        return as_rgb((255 * brightness).cpu().numpy())

    def _mirrored_conv(self, x: Tensor, layer: str) -> Tensor:
        """A convolution that keeps the size, by mirroring the picture at its edges."""
        weight, bias = self._weights(layer)
        return F.conv2d(F.pad(x, [weight.shape[-1] // 2] * 4, mode="reflect"), weight, bias)

    def _weights(self, layer: str) -> tuple[Tensor, Tensor]:
        return self._tensors[f"{layer}.weight"], self._tensors[f"{layer}.bias"]
