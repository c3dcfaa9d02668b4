"""Interpolates frames with a RIFE file."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from shared.errors import UserError
from shared.finishing.retiming import Gap
from shared.finishing.rife_layout import network_tensors, read_rife_layout
from shared.finishing.rife_network import RifeNetwork
from shared.weights.mapping import map_as_stored


class _Encoded(NamedTuple):
    """A source frame, and its copy on the device with the features."""

    frame: np.ndarray
    tensor: Tensor


class Rife:
    """An `Interpolator` that holds RIFE's weights on a device until it is dropped.

    Unless `dtype` says otherwise, it runs in fp16 on CUDA and in fp32 elsewhere.
    """

    def __init__(self, file: Path, device: torch.device, dtype: torch.dtype | None = None) -> None:
        layout = read_rife_layout(file)
        dtype = dtype or (torch.float16 if device.type == "cuda" else torch.float32)
        stored = network_tensors(map_as_stored(file))
        weights = {name: tensor.to(device, dtype, copy=True) for name, tensor in stored.items()}
        self._file = file
        self._device = device
        self._network = RifeNetwork(layout, weights)
        self._latest: _Encoded | None = None  # the later frame of one gap is the earlier frame of the next

    def fill(self, gap: Gap) -> Iterator[np.ndarray]:
        a = self._encoded(gap.earlier)
        b = self._encoded(gap.later)
        height, width = gap.earlier.shape[:2]
        for time in gap.times:
            yield self._to_frame(self._network.interpolate(a, b, float(time))[0, :, :height, :width])

    def _encoded(self, frame: np.ndarray) -> Tensor:
        """Uploads, pads and encodes a frame, unless it is the one that was encoded last."""
        if self._latest is None or self._latest.frame is not frame:
            height, width = frame.shape[:2]
            padded_width, padded_height = self._network.layout.padded((width, height))
            image = torch.from_numpy(frame.copy()).to(self._device).permute(2, 0, 1)[None].float() / 255
            image = F.pad(image.contiguous(), (0, padded_width - width, 0, padded_height - height))
            self._latest = _Encoded(frame, self._network.encode(image))
        return self._latest.tensor

    def _to_frame(self, image: Tensor) -> np.ndarray:
        if not image.isfinite().all():
            raise UserError(
                f'RIFE gave values that are not numbers, so "{self._file}" may be damaged. '
                "Download it again, or use the ffmpeg interpolator."
            )
        return (image * 255).round().byte().permute(1, 2, 0).contiguous().cpu().numpy()
