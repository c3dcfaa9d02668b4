"""The denoising loop of every variant. It keeps its place, so that it can go on under another plan or process."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from math import prod

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from models.runtime import Sampling
from models.wan.conditioning.base import Conditioning
from models.wan.state import Adjustments
from models.wan.tokens import grid_of
from models.wan.transformer import WanTransformer
from shared.attention.sparse.method import load_method
from shared.errors import UserError
from shared.execution import Execution
from shared.sampling.caches import StepCache
from shared.sampling.guidance import guide
from shared.sampling.phases import Step
from shared.sampling.solver import Solver


class Denoiser:
    def __init__(
        self,
        shape: tuple[int, int, int, int],
        texts: list[Tensor],
        conditioning: Conditioning,
        sampling: Sampling,
        source: Tensor | None = None,
    ) -> None:
        """`texts` holds the prompt's rows and, if anything needs them, the negative prompt's."""
        self._texts, self._conditioning, self._sampling = texts, conditioning, sampling
        self._solver, self._frames = Solver(sampling.levels), shape[1]
        prefix = torch.empty(1, shape[0], 0, *shape[2:]) if conditioning.prefix is None else conditioning.prefix
        generator, sigma = torch.Generator().manual_seed(sampling.seed), sampling.levels.sigmas[sampling.first_step]
        noise = torch.randn(1, shape[0], prefix.shape[2] + shape[1], *shape[2:], generator=generator, device="cpu")
        start = noise if source is None else torch.cat((prefix, source[None]), 2).lerp(noise, sigma)
        self._latents = conditioning.constrain(start)
        self._history, self.step = Solver.begin(generator), sampling.first_step
        self._rewind: dict[str, Tensor] | None = None
        self.skipped: set[int] = set()  # steps
        self.tally = [0, 0]  # of sparse attention: the blocks computed, and the blocks in all

    @property
    def latents(self) -> Tensor:
        """The video's own, [C, F, H, W]."""
        return self._latents[0, :, -self._frames :].cpu().contiguous()

    @property
    def tokens(self) -> int:
        return prod(grid_of(self._latents))

    def state(self) -> dict[str, Tensor]:
        """Where to go on from. Residuals are too large to save, so before a skipped step that is the last computed."""
        return self._rewind or {"step": torch.tensor(self.step), "noisy": self._latents, **self._history}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        history = {name: tensor.cpu() for name, tensor in state.items()}
        self.step, self._latents, self._history = int(history.pop("step")), history.pop("noisy"), history
        self._rewind = None

    def run(
        self,
        model: WanTransformer,
        execution: Execution,
        steps: Sequence[Step],
        on_step: Callable[[Tensor], None],
    ) -> None:
        """Takes those of `steps` that are still to come. `on_step` gets the clean latents as they look so far."""
        sampling, given, levels = self._sampling, self._conditioning, self._sampling.levels
        times = model.embed_time(torch.tensor([*levels.timesteps, 0], dtype=torch.float32))
        text = model.embed_text(pad_sequence(self._texts, batch_first=True))
        image = None if given.clip is None else model.embed_image(given.clip)
        control = None if given.control is None else given.control.to(model.device, model.dtype)
        unwanted = text[-1] if sampling.nag_scale != 1 else None
        if self._rewind:
            self.restore(self._rewind)
        sparsity, observer = sampling.sparsity, sampling.cache.observer if sampling.cache else None
        method = load_method(sparsity, grid_of(self._latents), model.device) if sparsity else None
        to_skip = (
            execution.portion.agreed(steps_to_skip(sampling.cache, steps, times[:-1])) if sampling.cache else set()
        )
        residuals: list[Tensor] = []  # of the last computed step, which also settles their order of tokens

        def predict(x: Tensor, step: Step) -> Tensor:
            nonlocal execution
            if step.zero:
                return torch.zeros_like(x)
            time = given.time(times[step.index], times[-1], x.shape[2])[None]
            if step.index in to_skip and residuals:
                self.skipped.add(step.index)
                velocities = model.predict_from_residuals(given.model_input(x), time, residuals, step.passes, execution)
            else:
                residuals.clear()
                if sparsity and step.index >= sparsity.dense_steps:
                    execution = replace(execution, sparse=method)
                on_residual = residuals.append if observer or step.index + 1 in to_skip else None
                adjustments = Adjustments(sampling.riflex, unwanted, sampling.nag_scale, step.skip_layers)
                velocities = model.predict(
                    given.model_input(x), time, text[: step.passes], execution, image, control, given.control_scale,
                    adjustments, on_residual,
                )  # fmt: skip
            if observer:
                observer(step.index, residuals)
            if step.passes == 1:
                return velocities
            return guide(velocities[:1], velocities[1:], step.guidance, sampling.cfg_zero_star)

        def take(step: Step) -> None:
            x = self._latents.to(model.device)
            velocity = predict(x, step)
            latents, history = self._solver.step(step.index, x, velocity, self._history)
            if not latents.isfinite().all():
                raise UserError(
                    f"The latents turned NaN at step {step.index + 1} of {len(levels.timesteps)}, with attention "
                    f'"{execution.attention.mode}". Try --quality exact; if that fails too, the weights are at fault.'
                )
            latents, rewind = given.constrain(latents), self.state() if step.index + 1 in to_skip else None
            self._latents, self._rewind = latents, rewind
            self._history, self.step = history, step.index + 1
            on_step(given.constrain(x - levels.sigmas[step.index] * velocity)[0, :, -self._frames :])

        for step in steps:
            if step.index >= self.step:
                take(step)
        if method:
            self.tally = [before + more for before, more in zip(self.tally, method.tally.tolist(), strict=True)]
        self.restore(self.state())  # leaves the device to whatever loads next


def steps_to_skip(cache: StepCache, steps: Sequence[Step], times: Tensor) -> set[int]:
    """`times` is the whole schedule's, embedded. A residual serves only steps whose passes run the same blocks."""
    modulation = times[:, :6].flatten(1)
    changes = [0.0, *(modulation.diff(dim=0).abs().mean(1) / modulation[:-1].abs().mean(1)).tolist()]
    skipped: set[int] = set()
    for (passes, _), alike in groupby(steps, lambda step: (step.passes, step.skip_layers)):
        if passes:
            skipped |= cache.skipped([step.index for step in alike], changes, passes)
    return skipped
