"""Decodes H3's sound with diffusers' audio VAE, always in fp32: in 16 bits it comes out far too quiet."""

from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKLMiniMaxH3Audio
from diffusers.models.autoencoders.autoencoder_kl_minimax_h3_audio import kaiser_sinc_filter1d
from torch import Tensor, nn

from models.h3.vae_config import AudioVaeConfig, read_audio_config
from models.h3.vae_statistics import read_statistics
from shared.errors import UserError
from shared.weights.checkpoint import map_tensors, real_value

SAMPLE_RATE = 32_000


@torch.no_grad()
def decode_sound(path: Path, latents: Tensor, device: torch.device) -> Tensor:
    """The samples [speakers, samples], from -1 to 1 on the CPU, of normalised latents [speakers, channels, length]."""
    config = read_audio_config(path)
    tensors = map_tensors(path)

    def read(name: str) -> Tensor:
        if name in tensors:
            return real_value(tensors, name, device, torch.float32)
        direction = read(f"{name}_v")
        return direction * read(f"{name}_g") / torch.linalg.vector_norm(direction, dim=(1, 2), keepdim=True)

    decoder = empty_decoder(config)
    # Every activation resamples by 2, with the same low-pass filter.
    low_pass = kaiser_sinc_filter1d(cutoff=0.25, half_width=0.3, kernel_size=12).to(device)
    filters = {name: low_pass for name, _ in decoder.named_buffers()}
    decoder.load_state_dict({name: read(name) for name in config.shapes()} | filters, assign=True)

    mean, std = read_statistics(path, tensors)
    latents = latents.cpu().float() * std[:, None] + mean[:, None]
    samples = torch.cat([decoder(speaker[None].to(device))[0].cpu() for speaker in latents])  # the VAE is mono
    if not samples.isfinite().all():
        raise UserError(f'The audio VAE gave NaN. "{path}" may be damaged: download it again.')
    return samples


def empty_decoder(config: AudioVaeConfig) -> nn.Sequential:
    """The VAE's decoding half on the meta device, with plain weights in place of weight-normed ones."""
    with torch.device("meta"):
        vae: Any = AutoencoderKLMiniMaxH3Audio(
            latent_dim=config.latent_dim,
            latent_channels=config.channels,
            decoder_dim=config.dim,
            resblock_kernel_sizes=config.kernels,
            resblock_dilation_sizes=(config.dilations,) * len(config.kernels),
        )
    for module in vae.decoder.modules():
        if hasattr(module, "weight_v"):
            nn.utils.remove_weight_norm(module)
    decoder = nn.Sequential()
    decoder.add_module("dec_in_proj", vae.dec_in_proj)
    decoder.add_module("decoder", vae.decoder)
    return decoder.eval()
