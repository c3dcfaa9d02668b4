"""The VAE's layers, run on one frame at a time. A frame is [height, width, channels].

The weights are those of diffusers' modules, after `fold_time` and `fold_doubling`.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from shared.kernels.plain import Kernels


def fold_time(part: nn.Module) -> None:
    """Makes each 3-D convolution a stack of 2-D ones, one for each frame, which cuDNN runs about twice as fast."""
    for conv in part.modules():
        if isinstance(conv, nn.Conv3d | nn.Conv2d):
            weight = conv.weight.movedim(2, 0).flatten(0, 1) if conv.weight.ndim == 5 else conv.weight
            conv.weight = nn.Parameter(weight.contiguous(memory_format=torch.channels_last), requires_grad=False)


def fold_doubling(part: nn.Module) -> None:
    """Folds each 2x upsampling into the convolution after it. One transposed convolution is under half the work."""
    for layer in part.modules():
        if getattr(layer, "mode", "").startswith("upsample"):
            conv = layer.get_submodule("resample.1")
            flipped = conv.get_parameter("weight").flip(2, 3).transpose(0, 1)
            weight = F.avg_pool2d(flipped.float(), 2, stride=1, padding=1, divisor_override=1).to(flipped.dtype)
            conv.weight = nn.Parameter(weight.contiguous(memory_format=torch.channels_last), requires_grad=False)


def as_image(x: Tensor) -> Tensor:
    """A frame as the [1, C, H, W] that a 2-D convolution takes."""
    return x[None].permute(0, 3, 1, 2)


def as_frame(image: Tensor) -> Tensor:
    """The inverse of `as_image`."""
    return image[0].permute(1, 2, 0).contiguous()


def as_clip(frames: list[Tensor]) -> Tensor:
    """Frames as the [1, C, F, H, W] that diffusers' modules take."""
    return torch.stack(frames).permute(3, 0, 1, 2)[None].contiguous()


def as_frames(clip: Tensor) -> list[Tensor]:
    """The inverse of `as_clip`."""
    return list(clip[0].permute(1, 2, 3, 0))


def convolve(conv: Any, x: Tensor, stride: int = 1) -> Tensor:
    """A 2-D convolution of one frame. With a stride, the caller does the padding."""
    return _convolve(x, conv.weight, conv.bias, stride)


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None = None, stride: int = 1) -> Tensor:
    padding = weight.shape[-1] // 2 if stride == 1 else 0
    return as_frame(F.conv2d(as_image(x), weight, bias, stride, padding))


class Sum:
    """A frame held as a lazy sum of tensors and a bias, so that the addition can be fused into the next norm."""

    def __init__(self, kernels: Kernels, terms: list[Tensor], bias: Tensor | None = None) -> None:
        self._kernels = kernels
        self._terms = terms
        self._bias = bias

    def plus(self, term: Tensor) -> "Sum":
        self._terms.append(term)
        return self

    def frame(self) -> Tensor:
        """The sum itself."""
        if self._bias is None and len(self._terms) == 1:
            return self._terms[0]
        return self._add(None, keep=True)

    def normed(self, norm: Any, keep: bool = False) -> Tensor:
        """The sum after an RMS norm and SiLU. Without `keep`, this object cannot be used again."""
        return self._add(norm.gamma.view(-1), keep)

    def _add(self, weight: Tensor | None, keep: bool) -> Tensor:
        bias = self._terms[0].new_zeros(self._terms[0].shape[-1]) if self._bias is None else self._bias
        out = self._kernels.sum_rms_silu(self._terms, bias, weight, keep)
        self._terms = self._terms[:1] if keep else []
        self._bias = None
        return out


class Causal:
    """Runs causal layers on one clip, and remembers the past frames that they need. Frames must come in order."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._past: dict[nn.Module, list[Tensor]] = {}  # the last two inputs of each convolution

    def of(self, frame: Tensor) -> Sum:
        """A frame as a `Sum` of one term."""
        return Sum(self._kernels, [frame])

    def conv(self, conv: Any, x: Tensor) -> Sum:
        """A causal 3-D convolution of the next frame."""
        frames = [*self._past.get(conv, []), x]
        self._past[conv] = frames[-2:]
        return self.across(conv, frames)

    def across(self, conv: Any, frames: list[Tensor]) -> Sum:
        """A 3-D convolution as a 2-D one on each of `frames`. Missing frames at the start count as zeros.

        It empties the list, so that each frame is freed once it is used.
        """
        weights = conv.weight.split(len(conv.bias))[-len(frames) :]
        return Sum(self._kernels, [_convolve(frames.pop(0), weight) for weight in weights], conv.bias)

    def upsample(self, conv: Any, x: Tensor) -> Sum:
        """Doubles the height and width, with a convolution that `fold_doubling` has prepared."""
        out = F.conv_transpose2d(as_image(x.contiguous()), conv.weight, stride=2, padding=1)
        return Sum(self._kernels, [as_frame(out)], conv.bias)

    def norm_conv(self, norm: Any, conv: Any, x: Sum) -> Sum:
        return self.conv(conv, x.normed(norm))

    def residual(self, block: Any, x: Sum) -> Sum:
        """A residual block: norm and convolution twice, plus the input."""
        out = self.conv(block.conv1, x.normed(block.norm1, keep=True))
        out = self.norm_conv(block.norm2, block.conv2, out)
        return out.plus(x.frame() if block.in_dim == block.out_dim else convolve(block.conv_shortcut, x.frame()))

    def middle(self, block: Any, x: Sum) -> Sum:
        """The block at the lowest resolution: residual blocks, with attention within the frame between them."""
        x = self.residual(block.resnets[0], x)
        for attention, resnet in zip(block.attentions, block.resnets[1:], strict=True):
            x = self.residual(resnet, self._attend(attention, x))
        return x

    def _attend(self, attention: Any, x: Sum) -> Sum:
        (frame,) = as_frames(attention(as_clip([x.frame()])))
        return self.of(frame.contiguous())
