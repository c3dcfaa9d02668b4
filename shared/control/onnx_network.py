"""Runs a network from an ONNX file. onnxruntime is optional, so it is imported only here, and only when one runs."""

from pathlib import Path
from typing import Any

import numpy as np

from shared.errors import UserError

_CUDA = "CUDAExecutionProvider"
_CPU = "CPUExecutionProvider"


class OnnxNetwork:
    """A network that takes one picture of a fixed `size`. That is its width and height, by default the file's."""

    def __init__(self, file: Path, device: str, size: tuple[int, int] | None = None) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.enable_cpu_mem_arena = False  # the arena would hold on to its peak, which is gigabytes for BiRefNet
        providers: list[Any] = [_CPU]
        if runs_on_card(device):
            providers.insert(0, (_CUDA, {"device_id": int(device.partition(":")[2] or 0)}))
        try:
            self._session = onnxruntime.InferenceSession(str(file), options, providers)
            [self._input] = self._session.get_inputs()
            _, _, height, width = self._input.shape
            self.size = size or (int(width), int(height))
        except Exception as error:  # onnxruntime's errors have no base class of their own
            raise UserError(
                f'"{file}" is damaged, or is not the network of that name ({error}). Delete it, and run again.'
            ) from error

    def __call__(self, pixels: np.ndarray) -> list[np.ndarray]:
        """The network's outputs for pixels [height, width, 3], each without its batch axis."""
        batch = np.ascontiguousarray(pixels.transpose(2, 0, 1)[None], np.float32)
        return [output[0] for output in self._session.run(None, {self._input.name: batch})]


def runs_on_card(device: str) -> bool:
    """Whether ONNX networks use this device. Only the package onnxruntime-gpu can use a card."""
    import onnxruntime

    return device.startswith("cuda") and _CUDA in onnxruntime.get_available_providers()
