"""The Wan transformer's input at any step of a job, for the benchmark's block-by-block check."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from models.runtime import Sampling
from models.wan.conditioning.base import Conditioning
from models.wan.denoise import Denoiser
from models.wan.transformer import WanTransformer
from shared.execution import Execution


@dataclass(frozen=True)
class WanNoisedWindow:
    """One window of a Wan job. See `models.bench.NoisedWindow`."""

    shape: tuple[int, int, int, int]  # of the latents
    text: Tensor
    conditioning: Conditioning
    sampling: Sampling
    clean: Tensor | None  # the source video's latents

    def predict(self, model: WanTransformer, steps: Sequence[int], execution: Execution) -> None:
        conditioning = self.conditioning
        latents = torch.cat([conditioning.model_input(self.noised(step)) for step in steps])
        timesteps = [self.sampling.levels.timesteps[step] for step in steps]
        *noisy_times, clean_time = model.embed_time(torch.tensor([*timesteps, 0], dtype=torch.float32))
        time = torch.stack([conditioning.time(noisy_time, clean_time, latents.shape[2]) for noisy_time in noisy_times])
        text = model.embed_text(self.text[None])
        image = None if conditioning.clip is None else model.embed_image(conditioning.clip)
        together = replace(execution, together=True)
        model.predict(latents, time, text, together, image, conditioning.control, conditioning.control_scale)

    def noised(self, step: int) -> Tensor:
        """The latents with which a job that restyles the source video would start at this step."""
        sampling = replace(self.sampling, first_step=step)
        return Denoiser(self.shape, [self.text], self.conditioning, sampling, self.clean).state()["noisy"]
