"""A sampler's diffusers scheduler, for comparing its timesteps with another program's."""

from typing import Any

import torch

from shared.sampling.levels import noise_levels
from shared.sampling.solver import Solver


def make_solver(sampler: str, steps: int, shift: float, device: torch.device) -> Any:
    return Solver(noise_levels(sampler, steps, shift))._scheduler
