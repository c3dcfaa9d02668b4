"""Flow-matching noise levels, and the solvers that step through them."""

from typing import Any

import numpy as np
import torch
from diffusers import FlowMatchEulerDiscreteScheduler, UniPCMultistepScheduler

# diffusers' own schedules differ from the official ones by up to 0.009, so the levels are always given.
_UNIPC_START = float(np.float32(0.999))


def make_solver(sampler: str, steps: int, shift: float, device: torch.device) -> Any:
    """A diffusers scheduler, ready to step. Its `timesteps` are on the 0 to 1000 scale."""
    solver: Any
    if sampler == "unipc":
        solver = UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=shift)
    else:
        solver = FlowMatchEulerDiscreteScheduler(shift=shift)
    start = _UNIPC_START if sampler == "unipc" else 1.0
    solver.set_timesteps(sigmas=np.linspace(start, 0, steps + 1)[:-1], device=device)
    solver.set_begin_index(0)
    return solver
