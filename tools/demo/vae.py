"""The demo's causal VAE: its shape, its loss and its latents."""

from collections.abc import Callable

import torch
from diffusers import AutoencoderKLWan
from torch import Tensor, nn

from tools.demo.clips import ClipPainter, Placement
from tools.demo.fit import mixed_precision
from tools.demo.vocabulary import PROMPTS

LATENT_CHANNELS = 16


def build_vae() -> AutoencoderKLWan:
    vae = AutoencoderKLWan(base_dim=16, z_dim=LATENT_CHANNELS, num_res_blocks=1)
    # With the default weights and a posterior variance of 1, colour takes many steps to get through the network.
    for name, module in vae.named_modules():
        if isinstance(module, nn.Conv2d | nn.Conv3d) and module.bias is not None:
            nn.init.zeros_(module.bias)
            if name.endswith(("conv2", "proj")):  # the end of a residual branch
                nn.init.zeros_(module.weight)
            else:
                nn.init.kaiming_normal_(module.weight, nonlinearity="linear")
    nn.init.constant_(vae.quant_conv.bias[LATENT_CHANNELS:], -4.0)
    return vae


def encode(vae: AutoencoderKLWan, clips: Tensor) -> tuple[Tensor, Tensor]:
    """The posterior's mean and log-variance."""
    mean, log_variance = vae.quant_conv(_in_two_chunks(vae.encoder, clips)).float().chunk(2, dim=1)
    return mean, log_variance.clamp(-30, 20)


def decode(vae: AutoencoderKLWan, latents: Tensor) -> Tensor:
    """Decodes latents to pixels, without diffusers' final clamp, which would block gradients."""
    return _in_two_chunks(vae.decoder, vae.post_quant_conv(latents)).float()


def _in_two_chunks(network: nn.Module, x: Tensor) -> Tensor:
    """Runs the causal encoder or decoder on the first frame, and then on all the others at once.

    The result equals that of diffusers' loop over latent frames, with a third of the kernel launches.
    """
    cache = [None] * sum(isinstance(module, nn.Conv3d) for module in network.modules())
    return torch.cat([network(chunk, feat_cache=cache, feat_idx=[0]) for chunk in (x[:, :, :1], x[:, :, 1:])], dim=2)


def reconstruction_loss(vae: AutoencoderKLWan, painter: ClipPainter, batch: int) -> Callable[[], Tensor]:
    def batch_loss() -> Tensor:
        clips = painter.draw(torch.randint(len(PROMPTS), (batch,), device=painter.device), "crossing")
        with mixed_precision(painter.device):
            mean, log_variance = encode(vae, clips)
            error = decode(vae, mean + (log_variance / 2).exp() * torch.randn_like(mean)) - clips
        divergence = (mean.square() + log_variance.exp() - 1 - log_variance).mean() / 2
        return error.square().mean() + 0.2 * error.abs().mean() + 1e-4 * divergence

    return batch_loss


@torch.no_grad()
def draw_latents(vae: AutoencoderKLWan, painter: ClipPainter, count: int, placement: Placement, batch: int) -> Tensor:
    """Posterior means of `count` new clips. Clip i shows prompt i modulo the number of prompts."""
    scenes = torch.arange(count, device=painter.device) % len(PROMPTS)
    with mixed_precision(painter.device):
        return torch.cat([encode(vae, painter.draw(part, placement))[0] for part in scenes.split(batch)])


def record_statistics(vae: AutoencoderKLWan, latents: Tensor) -> None:
    std, mean = torch.std_mean(latents, dim=(0, 2, 3, 4))
    vae.register_to_config(
        latents_mean=[round(value, 4) for value in mean.tolist()],
        latents_std=[round(value, 4) for value in std.clamp(min=0.01).tolist()],
    )


def statistics(vae: AutoencoderKLWan) -> tuple[Tensor, Tensor]:
    """The recorded mean and standard deviation, shaped to broadcast over latents."""
    mean, std = (torch.tensor(vae.config[key], device=vae.device) for key in ("latents_mean", "latents_std"))
    return mean.view(-1, 1, 1, 1), std.view(-1, 1, 1, 1)
