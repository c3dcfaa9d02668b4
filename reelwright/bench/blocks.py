"""Measures each path's error in every block of a real model.

The exact path runs through the model. Every other path gets a copy of each block's input, so errors do not pile up.
One block is on the device at a time, and it serves all timesteps before the next is loaded.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from math import inf
from pathlib import Path

import torch

from models.bench import Block, NoisedWindow, State
from models.runtime import Sampling
from reelwright.bench.errors import BlockError, PathErrors, summarise
from reelwright.bench.execution import REFERENCE, execution_of
from reelwright.job.values import EXPERTS
from reelwright.plan.backends import Backends
from reelwright.plan.schedule import levels_of, phases_of, windows_of
from reelwright.render.budget import Budget
from reelwright.render.disk_caches import block_cache
from reelwright.render.encoders import Encoders
from reelwright.render.inputs import InputMedia
from reelwright.render.model_cache import ModelCache, Transformer
from reelwright.task import Task
from shared.attention.registry import describe
from shared.errors import UserError
from shared.execution import Execution
from shared.kernels.select import load_kernels
from shared.memory.device import release
from shared.monitor import Monitor
from shared.sampling.phases import Phase
from shared.weights.precision import DTYPES, Precision

STAGE = "checking blocks"
STEPS_CHECKED = {1: 3, 2: 2}  # the model's number of experts -> how many steps of each are checked
CHUNK = 2048  # tokens


@dataclass
class _Path:
    """A path under test, and its results so far."""

    backends: Backends
    execution: Execution
    errors: list[BlockError] = field(default_factory=list)
    fault: str | None = None  # once it has raised an error, the path is left out


@torch.no_grad()
def check_blocks(task: Task, clip: Path | None, backends: Sequence[Backends], monitor: Monitor) -> list[PathErrors]:
    """Each path's errors. The model's input is `clip`, encoded and noised to each timestep, or else noise alone."""
    device = torch.device(task.plan.machine.device)
    release(device)
    budget = Budget(task.plan, device, monitor)
    models = ModelCache(task.plan.machine.device)
    window = _noised_window(task, clip, models, budget, monitor)
    paths = [_Path(each, execution_of(each, CHUNK, monitor.notice)) for each in backends]
    timesteps = levels_of(task.job).timesteps
    passes = checked_steps(phases_of(task.job))

    total = len(passes) * len(task.model.spec.bench().block_names())
    done = count(1)
    execution = Execution(chunk=CHUNK, between_blocks=lambda: monitor.progress(STAGE, next(done), total))
    monitor.progress(STAGE, 0, total)
    for phase, steps in passes:
        probe = _Probe(task, phase, [timesteps[step] for step in steps], paths, device)
        with budget.enforced():
            window.predict(probe.exact.with_blocks(probe.blocks(), probe.loras), steps, execution)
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


def _noised_window(task: Task, clip: Path | None, models: ModelCache, budget: Budget, monitor: Monitor) -> NoisedWindow:
    """Encodes the job's first window, with `clip` as the video to restyle."""
    job = task.job.model_copy(update={"video": str(clip) if clip else None})
    spec = task.model.spec
    files = task.model.locations
    encoders = Encoders(spec.runtime(files), files, models, budget, monitor)
    inputs = InputMedia(job).for_window(windows_of(job)[0], lead=None)
    text = encoders.encode_text(job.prompt)
    return spec.bench().noised_window(files, inputs, text, Sampling(levels_of(job), job.seed), encoders)


class _Probe:
    """Takes the place of each block in turn. It runs the exact block, and measures every path on the same input."""

    def __init__(
        self, task: Task, phase: Phase, timesteps: list[float], paths: list[_Path], device: torch.device
    ) -> None:
        self._bench = task.model.spec.bench()
        self._names = self._bench.block_names()
        self._compute = task.plan.backends.compute
        self._timesteps = timesteps
        self._paths = paths
        self._device = device
        self._expert = EXPERTS[phase.expert] if "transformer_low" in task.model.locations else None

        precisions = {self._compute, *(path.backends.precision for path in paths)}
        self._transformers = {name: _open_transformer(task, phase.expert, name, device) for name in precisions}
        self.exact = self._transformers[self._compute]
        self.loras = self.exact.open_loras(phase.loras, Monitor())  # the clips have already given their notices

        self._index = 0  # of the current block
        self._timesteps_left = iter(timesteps)  # on which the current block is still to be called
        self._loaded: dict[str, Block] = {}  # the current block, by precision

    def blocks(self) -> Iterator[Block]:
        """The probe itself, once for each block of the model."""
        for index in range(len(self._names)):
            self._index = index
            self._timesteps_left = iter(self._timesteps)
            yield self
            self._loaded.clear()

    def __call__(self, state: State, execution: Execution) -> None:
        """Checks the current block on one sample. The transformer calls this once for each timestep."""
        name = self._names[self._index]
        timestep = next(self._timesteps_left)
        before = self._bench.copy(state)
        self._block(self._compute)(state, REFERENCE)
        if not all(stream.sum().isfinite() for stream in self._bench.streams(state)):
            raise UserError(f"the exact path itself gives NaN or infinity in {name}, at timestep {timestep:.0f}")
        for path in self._paths:
            if path.fault:
                continue
            try:
                error = self._error(path, before, state)
            except Exception as failure:  # the other paths can still be measured
                path.fault = f"in {name}: {describe(failure)}"
            else:
                path.errors.append(BlockError(self._expert, name, timestep, error))

    def _error(self, path: _Path, before: State, expected: State) -> float:
        """The path's error, relative to what the exact block adds. Of several streams, the worst counts."""
        actual = self._bench.copy(before)
        self._block(path.backends.precision)(actual, path.execution)
        streams = self._bench.streams
        errors = []
        for start, wanted, got in zip(streams(before), streams(expected), streams(actual), strict=True):
            update = torch.dist(wanted, start).clamp(min=1e-20)
            errors.append(torch.dist(got, wanted) / update)
        return float(torch.stack(errors).max().nan_to_num(nan=inf, posinf=inf))

    def _block(self, precision: str) -> Block:
        """The current block in this precision, loaded when first needed."""
        if precision not in self._loaded:
            self._loaded[precision] = self._transformers[precision].block(self._index, self._device, self.loras)
        return self._loaded[precision]


def _open_transformer(task: Task, expert: int, linears: str, device: torch.device) -> Transformer:
    """Opens an expert's checkpoint, with its linears in the precision of that name."""
    files = task.model.locations
    file = files["transformer_low"] if expert and "transformer_low" in files else files["transformer"]
    precision = Precision(DTYPES[linears], DTYPES[task.plan.backends.compute])
    kernels = load_kernels(task.plan.backends.fused)  # they round the weights to 8 bits, as in a job
    return task.model.spec.runtime(files).open_transformer(file, precision, device, block_cache(), kernels)
