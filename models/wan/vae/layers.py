"""The VAE's layers on one frame, [height, width, channels], remembering what the next frames need."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from shared.kernels.plain import Kernels


def fold_time(part: nn.Module) -> None:
    """Makes each 3-D convolution a 2-D one over its frames side by side, which cuDNN runs about twice as fast."""
    for conv in part.modules():
        if isinstance(conv, nn.Conv3d | nn.Conv2d):
            weight = conv.weight.transpose(1, 2).flatten(1, 2) if conv.weight.ndim == 5 else conv.weight
            conv.weight = nn.Parameter(weight.contiguous(memory_format=torch.channels_last), requires_grad=False)


def as_image(x: Tensor) -> Tensor:
    return x[None].permute(0, 3, 1, 2)


def as_frame(image: Tensor) -> Tensor:
    return image[0].permute(1, 2, 0).contiguous()


def as_clip(frames: list[Tensor]) -> Tensor:
    return torch.stack(frames).permute(3, 0, 1, 2)[None].contiguous()


def as_frames(clip: Tensor) -> list[Tensor]:
    return list(clip[0].permute(1, 2, 3, 0))


def convolve(conv: Any, x: Tensor, stride: int = 1) -> Tensor:
    padding = conv.weight.shape[-1] // 2 if stride == 1 else 0
    return as_frame(F.conv2d(as_image(x), conv.weight, conv.bias, stride, padding))


class Causal:
    """One clip's way through the layers. Frames must come in order."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._past: dict[nn.Module, list[Tensor]] = {}

    def conv(self, conv: Any, x: Tensor) -> Tensor:
        older, newer = self._past.pop(conv, None) or [x.new_zeros(()).expand_as(x)] * 2
        self._past[conv] = [newer, x]
        window = torch.cat((older, newer, x), -1)
        del older
        return convolve(conv, window)

    def norm_conv(self, norm: Any, conv: Any, x: Tensor) -> Tensor:
        return self.conv(conv, self._kernels.rms_silu(x, norm.gamma.view(-1)))

    def residual(self, block: Any, x: Tensor) -> Tensor:
        out = self.norm_conv(block.norm2, block.conv2, self.norm_conv(block.norm1, block.conv1, x))
        return out.add_(x if block.in_dim == block.out_dim else convolve(block.conv_shortcut, x))

    def middle(self, block: Any, x: Tensor) -> Tensor:
        x = self.residual(block.resnets[0], x)
        for attention, resnet in zip(block.attentions, block.resnets[1:], strict=True):
            x = self.residual(resnet, as_frames(attention(as_clip([x])))[0].contiguous())
        return x
