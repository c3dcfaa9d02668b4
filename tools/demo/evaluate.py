"""Samples a saved demo model with diffusers' classes, and reports its scores."""

from pathlib import Path

import numpy as np
import torch
from diffusers import AutoencoderKLWan, UniPCMultistepScheduler, WanTransformer3DModel
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from tools.demo.clips import ClipPainter, to_frames
from tools.demo.recipe import Recipe
from tools.demo.score import PROMPTS, score
from tools.demo.transformer import EMPTY_PROMPT, predict_velocity
from tools.demo.vae import statistics


@torch.no_grad()
def report_vae(vae: AutoencoderKLWan, painter: ClipPainter, recipe: Recipe) -> None:
    clips = painter.draw(torch.arange(recipe.scored_prompts, device=painter.device))
    decoded = vae.decode(vae.encode(clips).latent_dist.mode()).sample
    psnr = 10 * torch.log10(4 / (decoded - clips).square().mean(dim=(0, 1, 3, 4)))
    print(f"VAE PSNR: {psnr.mean():.1f} dB, worst frame {psnr.min():.1f} dB", flush=True)
    _report_scores("VAE round trip", to_frames(decoded))


@torch.no_grad()
def report_samples(root: Path, prompts: Tensor, painter: ClipPainter, recipe: Recipe, sheet: Path) -> None:
    device = painter.device
    vae = AutoencoderKLWan.from_pretrained(root / "vae").to(device)
    transformer = WanTransformer3DModel.from_pretrained(root / "transformer").to(device)
    mean, std = statistics(vae)
    clips = painter.draw(torch.arange(recipe.scored_prompts, device=device))
    true_latents = (vae.encode(clips).latent_dist.mode() - mean) / std

    samples = []
    for title, given_frames in (("Text to video", 0), ("Image to video", 1)):
        scheduler = UniPCMultistepScheduler.from_pretrained(root / "scheduler")
        latents = _sample(transformer, scheduler, prompts, true_latents, given_frames, recipe)
        samples.append(to_frames(vae.decode(latents * std + mean).sample))
        _report_scores(title, samples[-1])
    _contact_sheet(np.concatenate(samples)).save(sheet)


def _sample(
    transformer: WanTransformer3DModel,
    scheduler: UniPCMultistepScheduler,
    prompts: Tensor,
    true_latents: Tensor,
    given_frames: int,
    recipe: Recipe,
) -> Tensor:
    """Denoise all but the first `given_frames` latent frames, which come from `true_latents`."""
    count, device = len(true_latents), true_latents.device
    text = torch.cat([prompts[:count], prompts[EMPTY_PROMPT].expand(count, -1, -1)])
    noised = torch.arange(true_latents.shape[2], device=device) >= given_frames
    scheduler.set_timesteps(device=device, sigmas=np.linspace(0.999, 0, recipe.sampling_steps + 1)[:-1])
    latents = torch.where(noised[:, None, None], torch.randn_like(true_latents), true_latents)
    for timestep in scheduler.timesteps:
        timesteps = (timestep.float() * noised).expand(2 * count, -1)
        prompted, unprompted = predict_velocity(transformer, torch.cat([latents, latents]), timesteps, text).chunk(2)
        latents = scheduler.step(unprompted + recipe.guidance * (prompted - unprompted), timestep, latents).prev_sample
        latents = torch.where(noised[:, None, None], latents, true_latents)
    return latents


def _report_scores(title: str, clips: NDArray[np.uint8]) -> None:
    scores = {prompt: score(frames, prompt) for prompt, frames in zip(PROMPTS, clips, strict=False)}
    colour = sum(result.colour for result in scores.values())
    direction = sum(result.direction for result in scores.values())
    failures = {prompt: result for prompt, result in scores.items() if not result.passed}
    both = len(scores) - len(failures)
    print(f"{title}: colour {colour}, direction {direction}, both {both} of {len(scores)}", flush=True)
    for prompt, result in list(failures.items())[:8]:
        print(f"  {prompt}: {result}", flush=True)


def _contact_sheet(clips: NDArray[np.uint8]) -> Image.Image:
    """The first, middle and last frame of each clip, four clips to a row."""
    frames = clips[:, [0, clips.shape[1] // 2, -1]]
    strips = np.concatenate(list(frames.swapaxes(0, 1)), axis=2)
    strips = np.pad(strips, ((0, -len(strips) % 4), (2, 2), (2, 2), (0, 0)), constant_values=128)
    rows = [np.concatenate(list(strips[first : first + 4]), axis=1) for first in range(0, len(strips), 4)]
    return Image.fromarray(np.concatenate(rows))
