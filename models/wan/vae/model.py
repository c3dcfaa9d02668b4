"""The VAE's weights, which visit the device only while they work."""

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
    def __init__(self, path: Path, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.config = read_vae_config(path)
        with torch.device("meta"):
            self.model: Any = AutoencoderKLWan.from_config(read_config(path) or _published(self.config)).eval()
        tensors = to_diffusers(self.config, real_values(map_tensors(path), torch.device("cpu"), dtype))
        self.model.load_state_dict(tensors, assign=True)
        self._mean = torch.tensor(self.model.config.latents_mean, device=device)
        self._std = torch.tensor(self.model.config.latents_std, device=device)
        fold_time(self.model)
        fold_doubling(self.model)

    def normalise(self, latent: Tensor) -> Tensor:
        return (latent.float() - self._mean) / self._std

    def denormalise(self, latent: Tensor) -> Tensor:
        return (latent.to(self.device) * self._std + self._mean).to(self.dtype).contiguous()

    @contextmanager
    def on_device(self, half: str) -> Iterator[None]:
        parts = torch.nn.ModuleList([getattr(self.model, half), self.model.quant_conv, self.model.post_quant_conv])
        homes = [(parameter, parameter.data) for parameter in parts.parameters()]
        try:
            for parameter, home in homes:
                parameter.data = home.to(self.device)
            yield
        finally:
            for parameter, home in homes:
                parameter.data = home


def _published(config: VaeConfig) -> dict[str, Any]:
    channels = 3 * config.patch_size**2
    sizes = {name: list(value) if isinstance(value, tuple) else value for name, value in asdict(config).items()}
    return sizes | PUBLISHED[config.z_dim] | {"in_channels": channels, "out_channels": channels}
