"""The denoising loop. It keeps its place, so that it can go on under another plan."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from models.wan.state import Execution
from models.wan.transformer import WanTransformer
from shared.errors import UserError
from shared.monitor import Monitor
from shared.sampling.schedule import make_solver


@dataclass(frozen=True)
class Sampling:
    sampler: str
    steps: int
    shift: float
    guidance: float
    seed: int


class Denoiser:
    def __init__(self, shape: tuple[int, ...], texts: list[Tensor], sampling: Sampling, device: torch.device) -> None:
        """`texts` holds the prompt's rows and, unless guidance is 1, the negative prompt's."""
        self._texts, self._guidance = texts, sampling.guidance
        self._solver = make_solver(sampling.sampler, sampling.steps, sampling.shift, device)
        self.latents = torch.randn(1, *shape, generator=torch.Generator().manual_seed(sampling.seed), device="cpu")
        self.step = 0

    def run(self, model: WanTransformer, execution: Execution, monitor: Monitor) -> None:
        timesteps = self._solver.timesteps
        times = model.embed_time(timesteps)
        text = model.embed_text(pad_sequence(self._texts, batch_first=True))
        self.latents = self.latents.to(model.device)
        monitor.progress("denoise", self.step, len(timesteps))
        while self.step < len(timesteps):
            velocity = self._guide(model.predict(self.latents, times[None, None, self.step], text, execution))
            latents = self._solver.step(velocity, timesteps[self.step], self.latents).prev_sample
            if not latents.isfinite().all():
                raise UserError(
                    f"The latents turned NaN at step {self.step + 1} of {len(timesteps)}, with attention "
                    f'"{execution.attention.mode}". Try --quality exact; if that fails too, the weights are at fault.'
                )
            self.latents, self.step = latents, self.step + 1
            monitor.progress("denoise", self.step, len(timesteps))

    def _guide(self, velocities: Tensor) -> Tensor:
        if len(velocities) == 1:
            return velocities
        wanted, unwanted = velocities.split(1)
        return unwanted + self._guidance * (wanted - unwanted)
