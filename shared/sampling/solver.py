"""diffusers' solvers as pure functions: all that one step leaves for the next is a dictionary of tensors."""

from collections.abc import Mapping
from copy import copy
from typing import Any

import torch
from diffusers import DPMSolverMultistepScheduler, FlowMatchEulerDiscreteScheduler, UniPCMultistepScheduler
from torch import Tensor

from shared.sampling.levels import Levels

History = Mapping[str, Tensor]

_COUNTERS = "lower_order_nums", "this_order"


class Solver:
    def __init__(self, levels: Levels) -> None:
        self._draws_noise = levels.sampler == "renoise"
        multistep = {"unipc": UniPCMultistepScheduler, "dpm++": DPMSolverMultistepScheduler}.get(levels.sampler)
        self._scheduler: Any = (
            multistep(prediction_type="flow_prediction", use_flow_sigmas=True)
            if multistep
            else FlowMatchEulerDiscreteScheduler(stochastic_sampling=self._draws_noise)
        )
        self._scheduler.num_inference_steps = len(levels.timesteps)
        # diffusers' own levels differ from the official ones by up to 0.009.
        self._scheduler.sigmas = torch.tensor(levels.sigmas)
        self._scheduler.timesteps = torch.tensor(levels.timesteps, dtype=torch.float32)

    @staticmethod
    def begin(generator: torch.Generator) -> History:
        """Fresh noise, where a sampler wants it, carries on from this CPU generator."""
        return {"generator": generator.get_state()}

    def step(self, index: int, x: Tensor, velocity: Tensor, history: History) -> tuple[Tensor, History]:
        """Changes nothing that it is given, so a step that fails can be taken again."""
        scheduler, generator = copy(self._scheduler), torch.Generator().set_state(history["generator"])
        scheduler.set_begin_index(index)
        samples = {name: history[name].to(x) for name in ("older", "newer", "last_sample") if name in history}
        scheduler.model_outputs = [samples.get("older"), samples.get("newer")]
        scheduler.last_sample = samples.get("last_sample")
        vars(scheduler).update({name: int(history[name]) for name in _COUNTERS if name in history})
        noise = {"generator": generator} if self._draws_noise else {}
        x = scheduler.step(velocity, scheduler.timesteps[index], x, **noise).prev_sample
        older, newer = scheduler.model_outputs
        left = {"older": older, "newer": newer, "last_sample": scheduler.last_sample, **self.begin(generator)}
        left |= {name: torch.tensor(vars(scheduler)[name]) for name in _COUNTERS if name in vars(scheduler)}
        return x, {name: tensor for name, tensor in left.items() if tensor is not None}
