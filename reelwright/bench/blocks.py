"""Each path's error in every block of a real model.

The exact path runs through the model. Every other path gets a copy of each block's input, so errors do not pile up.
One block is on the device at a time, and it serves all timesteps before the next is loaded.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from math import inf
from pathlib import Path
from typing import cast

import torch
from torch import Tensor

from models.runtime import Sampling
from models.wan.block import Block
from models.wan.conditioning import KINDS
from models.wan.conditioning.pixels import source_frames
from models.wan.denoise import Denoiser
from models.wan.loading import LoadedTransformer
from models.wan.lora import match_lora
from models.wan.state import Pass
from reelwright.bench.errors import BlockError, PathErrors, summarise
from reelwright.bench.execution import REFERENCE, execution_of
from reelwright.plan.backends import Backends
from reelwright.plan.schedule import EXPERTS, levels_of, phases_of, windows_of
from reelwright.render.budget import Budget
from reelwright.render.disk_caches import block_cache
from reelwright.render.encoders import Encoders
from reelwright.render.inputs import InputMedia
from reelwright.render.model_cache import ModelCache
from reelwright.runner import Task
from shared.attention.registry import describe
from shared.errors import UserError
from shared.execution import Execution
from shared.kernels.select import load_kernels
from shared.memory.device import release
from shared.monitor import Monitor
from shared.sampling.phases import Phase
from shared.weights.lora import LoraWeights
from shared.weights.precision import DTYPES, Precision

STAGE = "checking blocks"
STEPS_CHECKED = {1: 3, 2: 2}  # of each expert, by the number of experts
CHUNK = 2048


@dataclass
class _Path:
    backends: Backends
    run: Execution
    errors: list[BlockError] = field(default_factory=list)
    fault: str | None = None  # once there is one, the path is left out


@torch.no_grad()
def check_blocks(task: Task, clip: Path | None, backends: Sequence[Backends], monitor: Monitor) -> list[PathErrors]:
    """The model's input is `clip`, encoded and noised to each timestep. Without a clip it is noise alone."""
    device = torch.device(task.plan.machine.device)
    release(device)
    files = task.model.locations
    budget = Budget(task.plan, device, monitor)
    encoders = Encoders(task.model.spec.runtime(files), files, ModelCache(str(device)), budget, monitor)
    inputs = _Inputs(task, clip, encoders)
    paths = [_Path(each, execution_of(each, CHUNK, monitor.notice)) for each in backends]
    passes = checked_steps(phases_of(task.job))
    total, done = len(passes) * len(task.model.config.block_names()), count(1)
    monitor.progress(STAGE, 0, total)
    for phase, steps in passes:
        timesteps = [inputs.levels.timesteps[step] for step in steps]
        probe = _Probe(task, phase, timesteps, paths, device)
        with budget.enforced():
            inputs.run_through(probe, steps, lambda: monitor.progress(STAGE, next(done), total))
    return [summarise(path.backends, path.errors, path.fault) for path in paths]


def checked_steps(phases: Sequence[Phase]) -> list[tuple[Phase, list[int]]]:
    """A few steps of each expert, spread from its first to its last, with the phases that they belong to."""
    experts = {phase.expert for phase in phases}
    wanted = STEPS_CHECKED[len(experts)]
    chosen = set()
    for expert in experts:
        own = [step.index for phase in phases if phase.expert == expert for step in phase.steps]
        chosen |= {own[number * (len(own) - 1) // (wanted - 1)] for number in range(wanted)}
    by_phase = [(phase, [step.index for step in phase.steps if step.index in chosen]) for phase in phases]
    return [(phase, steps) for phase, steps in by_phase if steps]


class _Inputs:
    """What the transformer gets in the job: the encoded prompt, the conditioning and noised latents."""

    def __init__(self, task: Task, clip: Path | None, encoders: Encoders) -> None:
        job, model = task.job, task.model
        window = windows_of(job)[0]
        media = InputMedia(job.model_copy(update={"video": clip and str(clip)}))
        inputs = media.for_window(window, None)
        frames = source_frames(inputs)
        self.levels = levels_of(job)
        self._seed = job.seed
        self._text = encoders.encode_text(job.prompt)
        self._conditioning = KINDS[model.definition.conditioning](inputs, encoders, model.config)
        self._shape = task.plan.needs.vae.latent_shape(window.frames, job.height, job.width)
        self._clean = None if frames is None else encoders.encode_video(frames)

    def run_through(self, probe: "_Probe", steps: list[int], on_block: Callable[[], None]) -> None:
        """One pass, with a sample for each step."""
        given = self._conditioning
        model = probe.exact.with_blocks(probe.blocks(), probe.loras)
        latents = torch.cat([given.model_input(self._noised(step)) for step in steps])
        *noisy, clean = model.embed_time(torch.tensor([*probe.timesteps, 0], dtype=torch.float32))
        time = torch.stack([given.time(each, clean, latents.shape[2]) for each in noisy])
        text = model.embed_text(self._text[None])
        image = None if given.clip is None else model.embed_image(given.clip)
        run = Execution(chunk=CHUNK, together=True, between_blocks=on_block)
        model.predict(latents, time, text, run, image, given.control, given.control_scale)

    def _noised(self, step: int) -> Tensor:
        """The latents with which a job that restyles the clip would start at this step."""
        sampling = Sampling(self.levels, self._seed, first_step=step)
        return Denoiser(self._shape, [self._text], self._conditioning, sampling, self._clean).state()["noisy"]


class _Probe:
    """Stands in for each block in turn: runs the exact block, and measures every path beside it."""

    def __init__(
        self, task: Task, phase: Phase, timesteps: list[float], paths: list[_Path], device: torch.device
    ) -> None:
        config, files, compute = task.model.config, task.model.locations, task.plan.backends.compute
        file = files["transformer_low"] if phase.expert and files.get("transformer_low") else files["transformer"]
        kernels = load_kernels(task.plan.backends.fused)  # they round the weights to 8 bits, as in a job

        def opened(linears: str) -> LoadedTransformer:
            precision = Precision(DTYPES[linears], DTYPES[compute])
            return LoadedTransformer(file, config, precision, device, block_cache(), kernels)

        self._transformers = {name: opened(name) for name in {compute, *(path.backends.precision for path in paths)}}
        self.exact = self._transformers[compute]
        self.loras = [LoraWeights.open(lora, match_lora(lora, config)[0], strength) for lora, strength in phase.loras]
        self.timesteps = timesteps
        self._expert = EXPERTS[phase.expert] if files.get("transformer_low") else None
        self._names, self._compute, self._paths, self._device = config.block_names(), compute, paths, device
        self._index = 0
        self._samples = iter(timesteps)
        self._loaded: dict[str, Block] = {}  # the current block, by precision

    def blocks(self) -> Iterator[Block]:
        for index in range(len(self._names)):
            self._index, self._samples = index, iter(self.timesteps)
            yield cast(Block, self)
            self._loaded.clear()

    def __call__(self, state: Pass, run: Execution) -> None:
        """The transformer calls this for each sample in turn, so once for each timestep."""
        name = self._names[self._index]
        timestep = next(self._samples)
        before = _copy(state)
        self._block(self._compute)(state, REFERENCE)
        if not all(stream.sum().isfinite() for stream in _streams(state)):
            raise UserError(f"the exact path itself gives NaN or infinity in {name}, at timestep {timestep:.0f}")
        for path in self._paths:
            if path.fault:
                continue
            try:
                error = self._error(path, before, state)
            except Exception as failure:  # the other paths are still worth their figures
                path.fault = f"in {name}: {describe(failure)}"
            else:
                path.errors.append(BlockError(self._expert, name, timestep, error))

    def _error(self, path: _Path, before: Pass, expected: Pass) -> float:
        """Relative to what the exact block adds. A VACE block changes two streams, and the worse one counts."""
        actual = _copy(before)
        self._block(path.backends.precision)(actual, path.run)
        streams = zip(_streams(before), _streams(expected), _streams(actual), strict=True)
        errors = [
            torch.dist(got, wanted) / torch.dist(wanted, start).clamp(min=1e-20) for start, wanted, got in streams
        ]
        return float(torch.stack(errors).max().nan_to_num(inf, inf))

    def _block(self, precision: str) -> Block:
        if precision not in self._loaded:
            self._loaded[precision] = self._transformers[precision].block(self._index, self._device, self.loras)
        return self._loaded[precision]


def _streams(state: Pass) -> list[Tensor]:
    return [state.x] if state.control is None else [state.x, state.control]


def _copy(state: Pass) -> Pass:
    """Blocks change the streams in place."""
    return state._replace(x=state.x.clone(), control=None if state.control is None else state.control.clone())
