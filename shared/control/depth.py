"""Draws a frame's depth with Depth Anything V2, as VACE takes it: the nearest point white, the farthest black."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.nn import functional as F

from shared.attention.shield import attention_packages_hidden
from shared.control.pixels import as_rgb, canvas_size, standardised
from shared.errors import UserError
from shared.weights.checkpoint import map_tensors

_SHORT_SIDE = 518  # at which the network was trained


class DepthMaps:
    """The network in a folder of transformers' format. Call it with a frame."""

    def __init__(self, folder: Path, device: str) -> None:
        with attention_packages_hidden():
            from transformers import DepthAnythingConfig, DepthAnythingForDepthEstimation

        tensors = {name: tensor.clone() for name, tensor in map_tensors(folder).items()}
        try:
            config = DepthAnythingConfig.from_json_file(folder / "config.json")
            # Given no path, this opens no file. It renames the tensors to suit the installed version of transformers.
            network, report = DepthAnythingForDepthEstimation.from_pretrained(
                None, config=config, state_dict=tensors, dtype=torch.float32, output_loading_info=True
            )
            if report["missing_keys"]:  # transformers would fill them with random values
                raise ValueError(f"it lacks {min(report['missing_keys'])}")
        except (OSError, ValueError, RuntimeError) as error:
            raise UserError(
                f'"{folder}" is damaged, or is not Depth Anything V2 ({error}). Delete it, and run again.'
            ) from error
        self._network = network.to(device)
        self._device = device

    @torch.inference_mode()
    def __call__(self, frame: np.ndarray) -> np.ndarray:
        picture = Image.fromarray(frame)
        size = canvas_size(picture.size, _SHORT_SIDE, self._network.config.patch_size)
        pixels = standardised(np.asarray(picture.resize(size, Image.Resampling.BICUBIC)))
        nearness = self._network(torch.from_numpy(pixels).permute(2, 0, 1)[None].to(self._device)).predicted_depth
        nearness = F.interpolate(nearness[None], frame.shape[:2], mode="bilinear", align_corners=True)[0, 0]
        nearness -= nearness.min()
        stretched = nearness / nearness.max().clamp(min=1e-12)  # a flat picture comes out black
        return as_rgb((255 * stretched).cpu().numpy())
