"""Wan's models, as the render pipeline loads and runs them. See `models/runtime.py` for each method's contract.

What needs diffusers or transformers is imported late, so that a transformer can load while those libraries import.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from importlib import import_module
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from models.family import Files
from models.runtime import MediaEncoders, OnProgress, Sampling, WindowInputs
from models.wan.conditioning import KINDS
from models.wan.conditioning.pixels import source_frames
from models.wan.config import TransformerConfig
from models.wan.fidelity import difference
from models.wan.loading import LoadedTransformer
from models.wan.vae.headers import expected_vae_config
from shared.attention.shield import attention_packages_hidden
from shared.execution import Execution
from shared.kernels.plain import Kernels
from shared.memory.disk_cache import DiskCache
from shared.weights.precision import Precision

if TYPE_CHECKING:
    from models.wan.clip import ImageEncoder
    from models.wan.denoise import Denoiser
    from models.wan.text import TextEncoder
    from models.wan.vae.model import Vae


def import_libraries() -> None:
    """Imports the modules that need diffusers or transformers. Call it before any other import of one of them."""
    with attention_packages_hidden():
        for module in ("clip", "denoise", "text", "vae.model"):
            import_module(f"models.wan.{module}")


@dataclass(frozen=True)
class WanRuntime:
    """One Wan model with its files. See `models.runtime.Runtime`."""

    config: TransformerConfig
    conditioning: str
    files: Files

    joined_weights = ()  # no other file becomes part of the transformer

    def prompt_images(self, inputs: WindowInputs) -> tuple[()]:
        """None: Wan's text encoder reads no images."""
        return ()

    def load_sound_vae(self, device: torch.device) -> None:
        """None: Wan makes no sound."""

    def load_text_encoder(self, device: torch.device, dtype: torch.dtype) -> "TextEncoder":
        import_libraries()
        from models.wan.text import TextEncoder

        return TextEncoder(self.files["text_encoder"], self.files["tokenizer"], device, dtype)

    def load_image_encoder(self, device: torch.device) -> "ImageEncoder":
        import_libraries()
        from models.wan.clip import ImageEncoder

        return ImageEncoder(self.files["image_encoder"], device)

    def load_vae(self, device: torch.device, dtype: torch.dtype) -> "WanVideoVae":
        import_libraries()
        from models.wan.vae.model import Vae

        return WanVideoVae(Vae(self.files["vae"], device, dtype))

    def open_transformer(
        self, path: Path, precision: Precision, device: torch.device, cache: DiskCache, kernels: Kernels
    ) -> LoadedTransformer:
        return LoadedTransformer(path, self.config, precision, device, cache, kernels)

    def begin(
        self, inputs: WindowInputs, texts: list[Tensor], sampling: Sampling, encoders: MediaEncoders
    ) -> "Denoiser":
        import_libraries()
        from models.wan.denoise import Denoiser

        conditioning = KINDS[self.conditioning](inputs, encoders, self.config)
        frames = source_frames(inputs)
        source = None if frames is None else encoders.encode_video(frames)
        vae = expected_vae_config(self.files["vae"], self.config.out_channels)
        shape = vae.latent_shape(inputs.frames, inputs.height, inputs.width)
        return Denoiser(shape, texts, conditioning, sampling, source)

    def fast_path_error(
        self, fast: LoadedTransformer, execution: Execution, exact: LoadedTransformer, text: Tensor
    ) -> float:
        return difference(fast, execution, exact, text)


class WanVideoVae:
    """The Wan VAE's `encode` and `decode`, with progress reports. See `models.runtime.VideoVae`."""

    def __init__(self, vae: "Vae") -> None:
        self._vae = vae
        self.stride = vae.config.stride
        self.time_stride = vae.config.time_stride

    def encode(self, video: Iterable[Tensor], kernels: Kernels, strips: int, on_progress: OnProgress) -> Tensor:
        from models.wan.vae.encode import encode

        frames = sum(1 for _ in video)
        latent_rows = len(next(iter(video))) // self.stride
        on_frame = _counter(on_progress, frames * min(strips, latent_rows))
        return encode(self._vae, video, kernels, strips, on_frame)

    def decode(
        self, latents: Tensor, kernels: Kernels, strips: int, scratch: Path, on_progress: OnProgress
    ) -> Iterator[np.ndarray]:
        from models.wan.vae.decode import decode

        _, latent_frames, latent_rows, _ = latents.shape
        frames = (latent_frames - 1) * self.time_stride + 1
        on_frame = _counter(on_progress, frames * min(strips, latent_rows))
        return decode(self._vae, latents, kernels, strips, scratch, on_frame)


def _counter(on_progress: OnProgress, total: int) -> Callable[[], None]:
    """A function that reports one more of `total` as done each time it is called."""
    done = count(1)
    return lambda: on_progress(next(done), total)
