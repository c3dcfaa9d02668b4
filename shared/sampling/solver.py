"""diffusers' solvers as pure functions: all that one step leaves for the next is a dictionary of tensors."""

from collections.abc import Iterable, Mapping
from copy import copy
from typing import Any

import diffusers
import torch
from diffusers import DPMSolverMultistepScheduler, FlowMatchEulerDiscreteScheduler, UniPCMultistepScheduler
from torch import Tensor

from shared.errors import UserError, how_to_install
from shared.sampling.levels import Levels

History = Mapping[str, Tensor]

# The private fields in which each of diffusers' schedulers keeps its history.
_SAMPLES = {"unipc": ("model_outputs", "last_sample"), "dpm++": ("model_outputs",)}
_COUNTERS = {"unipc": ("lower_order_nums", "this_order"), "dpm++": ("lower_order_nums",)}


class Solver:
    """Takes latents from one noise level to the next, with one of diffusers' schedulers."""

    def __init__(self, levels: Levels) -> None:
        self._draws_noise = levels.sampler == "renoise"
        multistep = {"unipc": UniPCMultistepScheduler, "dpm++": DPMSolverMultistepScheduler}.get(levels.sampler)
        self._scheduler: Any
        if multistep:
            self._scheduler = multistep(prediction_type="flow_prediction", use_flow_sigmas=True)
        else:
            self._scheduler = FlowMatchEulerDiscreteScheduler(stochastic_sampling=self._draws_noise)
        self._counters = _COUNTERS.get(levels.sampler, ())
        _require(self._scheduler, ("sigmas", "timesteps", *_SAMPLES.get(levels.sampler, ())))
        self._scheduler.num_inference_steps = len(levels.timesteps)
        # diffusers' own levels differ from the official ones by up to 0.009.
        self._scheduler.sigmas = torch.tensor(levels.sigmas)
        self._scheduler.timesteps = torch.tensor(levels.timesteps, dtype=torch.float32)

    @staticmethod
    def begin(generator: torch.Generator) -> History:
        """The history before the first step. A sampler that draws noise goes on from this CPU generator."""
        return {"generator": generator.get_state()}

    def step(self, index: int, x: Tensor, velocity: Tensor, history: History) -> tuple[Tensor, History]:
        """The next latents and history. It changes no argument, so a step that fails can be taken again."""
        scheduler = copy(self._scheduler)
        generator = torch.Generator().set_state(history["generator"])
        scheduler.set_begin_index(index)
        samples = {name: history[name].to(x) for name in ("older", "newer", "last_sample") if name in history}
        scheduler.model_outputs = [samples.get("older"), samples.get("newer")]
        scheduler.last_sample = samples.get("last_sample")
        vars(scheduler).update({name: int(history[name]) for name in self._counters if name in history})

        noise = {"generator": generator} if self._draws_noise else {}
        x = scheduler.step(velocity, scheduler.timesteps[index], x, **noise).prev_sample
        _require(scheduler, self._counters)  # one of them exists only after a step

        older, newer = scheduler.model_outputs
        after = {"older": older, "newer": newer, "last_sample": scheduler.last_sample, **self.begin(generator)}
        after |= {name: torch.tensor(vars(scheduler)[name]) for name in self._counters}
        return x, {name: tensor for name, tensor in after.items() if tensor is not None}


def _require(scheduler: object, fields: Iterable[str]) -> None:
    """Checks that a scheduler has the private fields that we set.

    If diffusers renamed one, the solver would otherwise lose its history without an error.
    """
    missing = [name for name in fields if name not in vars(scheduler)]
    if missing:
        raise UserError(
            f"diffusers {diffusers.__version__} cannot be used: its {type(scheduler).__name__} has no field "
            f"{missing[0]}. {how_to_install('diffusers==0.43.0')}."
        )
