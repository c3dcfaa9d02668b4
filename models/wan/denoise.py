"""The denoising loop of every Wan variant. It can stop after any step, and resume under another plan or process."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import groupby
from math import prod

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from models.runtime import Sampling
from models.wan.animate.stream import DrivingStream, in_whole_frames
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
    """One window's noisy latents, and the loop that denoises them. See `models.runtime.Denoising`."""

    sound_latents = None  # Wan makes no sound

    def __init__(
        self,
        shape: tuple[int, int, int, int],
        texts: list[Tensor],
        conditioning: Conditioning,
        sampling: Sampling,
        source: Tensor | None = None,
    ) -> None:
        """Draws the noise for latents of `shape`, [C, F, H, W].

        `texts` holds the prompt's embeddings and, if the job needs them, the negative prompt's and the driving
        prompt's. `source` is the latents of a video to restyle, which are mixed with the noise.
        """
        self.step = sampling.first_step  # the next one to take
        self.skipped: set[int] = set()  # the steps that a step cache skipped
        self.tally = [0, 0]  # sparse attention's counts: [blocks computed, total blocks]
        self._texts = texts
        self._conditioning = conditioning
        self._sampling = sampling
        self._solver = Solver(sampling.levels)
        self._rewind: dict[str, Tensor] | None = None  # see `state`

        channels, frames, height, width = shape
        prefix = conditioning.prefix
        if prefix is None:
            prefix = torch.empty(1, channels, 0, height, width)
        self._video = slice(prefix.shape[2], prefix.shape[2] + frames)  # the video's own among the latent frames
        all_frames = self._video.stop + conditioning.padding
        generator = torch.Generator().manual_seed(sampling.seed)
        start = torch.randn(1, channels, all_frames, height, width, generator=generator, device="cpu")
        if source is not None:
            sigma = sampling.levels.sigmas[sampling.first_step]
            padding = source[None, :, -1:].expand(-1, -1, conditioning.padding, -1, -1)
            start = torch.cat((prefix, source[None], padding), 2).lerp(start, sigma)
        else:
            start *= sampling.levels.first_noise
        self._latents = conditioning.constrain(start)
        self._history = Solver.begin(generator)

    @property
    def latents(self) -> Tensor:
        """The video's latents [C, F, H, W], without the conditioning's prefix and padding."""
        return self._latents[0, :, self._video].cpu().contiguous()

    @property
    def tokens(self) -> int:
        return prod(grid_of(self._latents))

    def state(self) -> dict[str, Tensor]:
        """The state to resume from.

        A skipped step needs the last computed step's residuals, which are too large to save. So if the next step is to
        be skipped, this is the state from before that computed step.
        """
        return self._rewind or {"step": torch.tensor(self.step), "noisy": self._latents, **self._history}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        tensors = {name: tensor.cpu() for name, tensor in state.items()}
        self.step = int(tensors.pop("step"))
        self._latents = tensors.pop("noisy")
        self._history = tensors
        self._rewind = None

    def run(
        self,
        model: WanTransformer,
        execution: Execution,
        steps: Sequence[Step],
        on_step: Callable[[Tensor], None],
    ) -> None:
        """Takes those of `steps` that are still to come. `on_step` gets the estimate of the clean latents."""
        if self._rewind:  # an earlier attempt failed, and its residuals are gone
            self.restore(self._rewind)
        grid = grid_of(self._latents)
        predictor = _Predictor(model, execution, self._texts, self._conditioning, self._sampling, grid, steps)
        with closing(predictor):
            for step in steps:
                if step.index >= self.step:
                    self._take_step(step, predictor, on_step)
        if predictor.sparse_method:
            computed, total = predictor.sparse_method.tally.tolist()
            self.tally = [self.tally[0] + computed, self.tally[1] + total]
        self.restore(self.state())  # moves everything to the CPU, so that the device is free for what loads next

    def _take_step(self, step: Step, predictor: "_Predictor", on_step: Callable[[Tensor], None]) -> None:
        """Takes one step. The state changes only after the solver has succeeded, so a failed step can be retried."""
        levels = self._sampling.levels
        x = self._latents.to(predictor.model.device)
        if predictor.skips(step):
            self.skipped.add(step.index)
        velocity = predictor.velocity(x, step)
        latents, history = self._solver.step(step.index, x, velocity, self._history)
        if not latents.isfinite().all():
            raise UserError(
                f"The latents turned NaN at step {step.index + 1} of {len(levels.timesteps)}, with attention "
                f'"{predictor.execution.attention.mode}". Try --quality exact; if that fails too, the weights are at '
                "fault."
            )
        latents = self._conditioning.constrain(latents)

        self._rewind = self.state() if step.index + 1 in predictor.to_skip else None
        self._latents = latents
        self._history = history
        self.step = step.index + 1

        estimate = self._conditioning.constrain(x - levels.sigmas[step.index] * velocity)
        on_step(estimate[0, :, self._video])


class _Predictor:
    """Predicts the guided velocity at each step of one phase. It keeps the steps' shared embeddings on the device."""

    def __init__(
        self,
        model: WanTransformer,
        execution: Execution,
        texts: list[Tensor],
        conditioning: Conditioning,
        sampling: Sampling,
        grid: tuple[int, int, int],
        steps: Sequence[Step],
    ) -> None:
        self.model = model
        self.execution = execution
        self._conditioning = conditioning
        self._sampling = sampling
        self._driving: DrivingStream | None = None
        if conditioning.driving:
            *texts, driving_text = texts
            self._driving = DrivingStream(model, conditioning.driving, driving_text, grid, execution, sampling.riflex)
            self.execution = in_whole_frames(execution, grid)
        # Each step's timestep, and last the timestep 0 of frames that are already clean.
        self._times = model.embed_time(torch.tensor([*sampling.levels.timesteps, 0], dtype=torch.float32))
        self._text = model.embed_text(pad_sequence(texts, batch_first=True))
        self._image = None if conditioning.clip is None else model.embed_image(conditioning.clip)
        self._control = None if conditioning.control is None else conditioning.control.to(model.device, model.dtype)
        self._nag_text = self._text[-1] if sampling.nag_scale != 1 else None
        self.sparse_method = load_method(sampling.sparsity, grid, model.device) if sampling.sparsity else None
        self.to_skip: set[int] = set()
        if sampling.cache:
            self.to_skip = execution.portion.agreed(steps_to_skip(sampling.cache, steps, self._times[:-1]))
        self._observer = sampling.cache.observer if sampling.cache else None
        self._residuals: list[Tensor] = []  # what the blocks added in the last computed step, for each pass

    def close(self) -> None:
        if self._driving:
            self._driving.close()

    def skips(self, step: Step) -> bool:
        """Whether the step cache stands in for the blocks at this step."""
        return not step.zero and step.index in self.to_skip and bool(self._residuals)

    def velocity(self, x: Tensor, step: Step) -> Tensor:
        """The velocity of latents `x`, after classifier-free guidance."""
        if step.zero:
            return torch.zeros_like(x)
        time = self._conditioning.time(self._times[step.index], self._times[-1], x.shape[2])[None]
        if self.skips(step):
            velocities = self.model.predict_from_residuals(
                self._conditioning.model_input(x), time, self._residuals, step.passes, self.execution
            )
        else:
            velocities = self._compute(x, time, step)
        if self._observer:
            self._observer(step.index, self._residuals)
        if step.passes == 1:
            return velocities
        return guide(velocities[:1], velocities[1:], step.guidance, self._sampling.cfg_zero_star)

    def _compute(self, x: Tensor, time: Tensor, step: Step) -> Tensor:
        """Runs the whole transformer, once for each guidance pass."""
        sampling = self._sampling
        self._residuals.clear()
        # Turn sparsity on only in a computed step: it reorders the tokens, and kept residuals have the old order.
        if sampling.sparsity and step.index >= sampling.first_step + sampling.sparsity.dense_steps:
            self.execution = replace(self.execution, sparse=self.sparse_method)
        keeps_residuals = self._observer or step.index + 1 in self.to_skip
        return self.model.predict(
            self._conditioning.model_input(x),
            time,
            self._text[: step.passes],
            self.execution,
            self._image,
            self._control,
            self._conditioning.control_scale,
            Adjustments(sampling.riflex, self._nag_text, sampling.nag_scale, step.skip_layers),
            self._residuals.append if keeps_residuals else None,
            self._driving.advance if self._driving else None,
        )


def steps_to_skip(cache: StepCache, steps: Sequence[Step], times: Tensor) -> set[int]:
    """Those of `steps` that the cache skips. `times` is the embedded timesteps of the whole schedule."""
    modulation = times[:, :6].flatten(1)
    relative_changes = modulation.diff(dim=0).abs().mean(1) / modulation[:-1].abs().mean(1)
    changes = [0.0, *relative_changes.tolist()]
    skipped: set[int] = set()
    # A residual can be reused only by steps that have the same passes and run the same blocks.
    for (passes, _), alike in groupby(steps, lambda step: (step.passes, step.skip_layers)):
        if passes:
            skipped |= cache.skipped([step.index for step in alike], changes, passes)
    return skipped
