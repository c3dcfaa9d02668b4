"""The VAE's weights. They stay in RAM, and are copied to the device only while they are used."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKLWan
from torch import Tensor

from models.wan.vae.config import VaeConfig
from models.wan.vae.headers import read_vae_config
from models.wan.vae.layers import fold_doubling, fold_time
from models.wan.vae.names import to_diffusers
from models.wan.vae.statistics import PUBLISHED
from shared.weights.checkpoint import map_tensors, real_values
from shared.weights.header import read_config


class Vae:
    """diffusers' Wan VAE, with its weights in the form that `layers` runs."""

    def __init__(self, path: Path, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.config = read_vae_config(path)
        with torch.device("meta"):
            self.model: Any = AutoencoderKLWan.from_config(read_config(path) or _published_config(self.config)).eval()
        tensors = to_diffusers(self.config, real_values(map_tensors(path), torch.device("cpu"), dtype))
        self.model.load_state_dict(tensors, assign=True)
        self._mean = torch.tensor(self.model.config.latents_mean, device=device)
        self._std = torch.tensor(self.model.config.latents_std, device=device)
        fold_time(self.model)
        fold_doubling(self.model)

    def normalise(self, latent: Tensor) -> Tensor:
        """A latent frame from the encoder, in the scale that the transformer works in."""
        return (latent.float() - self._mean) / self._std

    def denormalise(self, latent: Tensor) -> Tensor:
        """The inverse of `normalise`, on the decoder's device and in its type."""
        return (latent.to(self.device) * self._std + self._mean).to(self.dtype).contiguous()

    @contextmanager
    def on_device(self, half: str) -> Iterator[None]:
        """Puts the "encoder" or the "decoder" on the device for the length of a `with` block."""
        parts = torch.nn.ModuleList([getattr(self.model, half), self.model.quant_conv, self.model.post_quant_conv])
        originals = [(parameter, parameter.data) for parameter in parts.parameters()]
        try:
            for parameter, data in originals:
                parameter.data = data.to(self.device)
            yield
        finally:
            for parameter, data in originals:
                parameter.data = data


def _published_config(config: VaeConfig) -> dict[str, Any]:
    """The diffusers config for a file that comes without one."""
    channels = 3 * config.patch_size**2
    sizes = {name: list(value) if isinstance(value, tuple) else value for name, value in asdict(config).items()}
    return sizes | PUBLISHED[config.z_dim] | {"in_channels": channels, "out_channels": channels}
