"""RIFE's network (Huang et al., "Real-Time Intermediate Flow Estimation for Video Frame Interpolation").

Convolutions run in the weights' dtype. Frames, the flow and the sampling grid stay in fp32, since fp16 cannot tell
neighbouring positions apart in a large frame.
"""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from shared.finishing.rife_layout import RESIDUAL_LAYERS, RifeLayout


class RifeNetwork:
    """Estimates the flow from a moment between two frames to each of them, and mixes the two warped frames."""

    def __init__(self, layout: RifeLayout, weights: Mapping[str, Tensor]) -> None:
        self.layout = layout
        self.weights = weights
        self.dtype = weights["block0.lastconv.0.weight"].dtype

    def encode(self, image: Tensor) -> Tensor:
        """A padded RGB image in [0, 1], [1, 3, H, W], with its features appended as channels."""
        x = image.to(self.dtype)
        if self.layout.deep_encoder:
            x = _activate(self._conv("encode.cnn0", x, stride=2))
            x = _activate(self._conv("encode.cnn1", x))
            x = _activate(self._conv("encode.cnn2", x))
            features = self._deconv("encode.cnn3", x)
        else:
            features = self._deconv("encode.1", self._conv("encode.0", x, stride=2))
        return torch.cat([image, features.float()], dim=1)

    def interpolate(self, a: Tensor, b: Tensor, time: float) -> Tensor:
        """The image at a time between two encoded frames: 0 at `a`, and 1 at `b`."""
        flow = None  # in pixels: (x, y) towards a, then (x, y) towards b
        state = None  # the mask's logit, then the carry
        for block, scale in enumerate(self.layout.scales):
            x = self._block(f"block{block}", self._block_input(a, b, time, flow, state, scale))
            x = _resize(x, scale)
            change = x[:, :4].float() * scale
            flow = change if flow is None else flow.add_(change)
            state = x[:, 4 : 5 + self.layout.carry]
        assert flow is not None and state is not None
        mask = state[:, :1].float().sigmoid()
        return mask * _warp(a[:, :3], flow[:, :2]) + (1 - mask) * _warp(b[:, :3], flow[:, 2:])

    def _block_input(
        self, a: Tensor, b: Tensor, time: float, flow: Tensor | None, state: Tensor | None, scale: int
    ) -> Tensor:
        """Both frames as the flow so far warps them, and what the last block found, all shrunk by `scale`."""

        def shrunk(x: Tensor) -> Tensor:
            return _resize(x, 1 / scale).to(self.dtype)

        if flow is None or state is None:
            a, b, found = shrunk(a), shrunk(b), []
        else:
            a = shrunk(_warp(a, flow[:, :2]))
            b = shrunk(_warp(b, flow[:, 2:]))
            found = [shrunk(state), shrunk(flow) / scale]
        times = torch.full_like(a[:, :1], time)
        return torch.cat([a[:, :3], b[:, :3], a[:, 3:], b[:, 3:], times, *found], dim=1)

    def _block(self, name: str, x: Tensor) -> Tensor:
        x = _activate(self._conv(f"{name}.conv0.0.0", x, stride=2))
        x = _activate(self._conv(f"{name}.conv0.1.0", x, stride=2))
        for number in range(RESIDUAL_LAYERS):
            layer = f"{name}.convblock.{number}"
            x = _activate(x + self.weights[f"{layer}.beta"] * self._conv(f"{layer}.conv", x))
        return F.pixel_shuffle(self._deconv(f"{name}.lastconv.0", x), 2)

    def _conv(self, name: str, x: Tensor, stride: int = 1) -> Tensor:
        return F.conv2d(x, self.weights[f"{name}.weight"], self.weights[f"{name}.bias"], stride, padding=1)

    def _deconv(self, name: str, x: Tensor) -> Tensor:
        return F.conv_transpose2d(x, self.weights[f"{name}.weight"], self.weights[f"{name}.bias"], stride=2, padding=1)


def _activate(x: Tensor) -> Tensor:
    return F.leaky_relu(x, 0.2, inplace=True)


def _resize(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else F.interpolate(x, scale_factor=factor, mode="bilinear")


def _warp(image: Tensor, flow: Tensor) -> Tensor:
    """Samples the image at each pixel's position plus its flow."""
    height, width = image.shape[2:]
    # The grid runs from -1 to 1 between the centres of the outermost pixels.
    x = torch.linspace(-1, 1, width, device=flow.device) + flow[:, 0] * (2 / (width - 1))
    y = torch.linspace(-1, 1, height, device=flow.device)[:, None] + flow[:, 1] * (2 / (height - 1))
    return F.grid_sample(image, torch.stack([x, y], dim=-1), padding_mode="border", align_corners=True)
