"""Real-ESRGAN's two networks. Each takes RGB in [0, 1], as [1, 3, height, width], and gives it enlarged, unclamped."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from shared.finishing.upscaler_layout import CompactLayout, RrdbLayout

_RESIDUAL_SCALE = 0.2
_LEAK = 0.2


@dataclass(frozen=True)
class Rrdb:
    """The large network: residual-in-residual dense blocks at the input's size, then doublings."""

    layout: RrdbLayout
    weights: Mapping[str, Tensor]

    def __call__(self, image: Tensor) -> Tensor:
        height, width = image.shape[2:]
        x = self._features(self._folded(image))
        for step in range(1, self.layout.doublings + 1):
            x = F.interpolate(x, scale_factor=2, mode="nearest")
            x = self._activated(f"conv_up{step}", x)
        x = self._activated("conv_hr", x)
        x = _conv(self.weights, "conv_last", x)
        return x[:, :, : height * self.layout.scale, : width * self.layout.scale]

    def _folded(self, image: Tensor) -> Tensor:
        """The image with each square of pixels folded into channels, as the 2x and 1x kinds take it."""
        side = self.layout.unshuffle
        if side == 1:
            return image
        height, width = image.shape[2:]
        padded = F.pad(image, (0, -width % side, 0, -height % side), mode="replicate")
        return F.pixel_unshuffle(padded, side).contiguous(memory_format=torch.channels_last)

    def _features(self, image: Tensor) -> Tensor:
        x = first = _conv(self.weights, "conv_first", image)
        for block in range(self.layout.blocks):
            h = x
            for dense in (1, 2, 3):
                h = self._dense_block(f"body.{block}.rdb{dense}", h)
            x = x.add(h, alpha=_RESIDUAL_SCALE)
        return first + _conv(self.weights, "conv_body", x)

    def _dense_block(self, name: str, x: Tensor) -> Tensor:
        joined = x
        for layer in (1, 2, 3, 4):
            joined = torch.cat([joined, self._activated(f"{name}.conv{layer}", joined)], dim=1)
        return x.add(_conv(self.weights, f"{name}.conv5", joined), alpha=_RESIDUAL_SCALE)

    def _activated(self, name: str, x: Tensor) -> Tensor:
        return F.leaky_relu_(_conv(self.weights, name, x), _LEAK)


@dataclass(frozen=True)
class Compact:
    """The small network, which predicts what to add to the input's enlarged pixels."""

    layout: CompactLayout
    weights: Mapping[str, Tensor]

    def __call__(self, image: Tensor) -> Tensor:
        x = _conv(self.weights, "body.0", image)
        for layer in range(1, self.layout.convolutions):
            x = F.prelu(x, self.weights[f"body.{2 * layer - 1}.weight"])
            x = _conv(self.weights, f"body.{2 * layer}", x)
        x = F.pixel_shuffle(x, self.layout.scale)
        return x.add_(F.interpolate(image, scale_factor=self.layout.scale, mode="nearest"))


def _conv(weights: Mapping[str, Tensor], name: str, x: Tensor) -> Tensor:
    return F.conv2d(x, weights[f"{name}.weight"], weights[f"{name}.bias"], padding=1)
