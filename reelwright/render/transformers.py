"""Loads a job's transformers within the memory plan, and runs each phase of denoising on the right one."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from threading import Event
from typing import Any

from torch import Tensor

from models.family import Files
from models.runtime import Denoising, Runtime
from reelwright.render.budget import Budget
from reelwright.render.model_cache import ModelCache, Transformer
from shared.attention.router import Attention
from shared.background import Background
from shared.errors import Cancelled
from shared.execution import Execution
from shared.kernels.select import load_kernels
from shared.kernels.warm_up import warm_up
from shared.memory.device import paced
from shared.memory.graphs import Eager, Graphs
from shared.memory.read_ahead import reading_ahead
from shared.memory.store import EVERY_PLACE, Place
from shared.monitor import Monitor
from shared.parallel.portion import Portion
from shared.sampling.phases import Phase
from shared.weights.header import weight_files

OnReady = Callable[[], None]  # called when the weights are loaded, before a phase's first step
OnStep = Callable[[Tensor], None]  # called after each step, with the estimate of the clean latents


class Transformers:
    """A job's one transformer, or its two experts: 0 for high noise and 1 for low."""

    def __init__(
        self,
        runtime: Runtime,
        files: Files,
        phases: Sequence[Phase],
        models: ModelCache,
        budget: Budget,
        monitor: Monitor,
    ) -> None:
        self._runtime = runtime
        self._files = files
        self._phases = phases
        self._models = models
        self._budget = budget
        self._monitor = monitor
        checkpoints = (files["transformer"], files.get("transformer_low", files["transformer"]))
        self.paths: dict[int, Path] = {phase.expert: checkpoints[phase.expert] for phase in phases}
        self.attention_modes: set[str] = set()  # the dense modes that have run

    def make_room_for(self, expert: int) -> dict[int, Transformer]:
        """Unloads the other expert if both do not fit, and moves blocks that are already loaded to suit the plan.

        Returns the transformers that stay, by expert.
        """
        plan = self._budget.plan
        both_fit = plan.needs.experts > 1
        paths = self.paths if both_fit else {expert: self.paths[expert]}
        with self._monitor.timed("load"):
            transformers = self._models.transformers(self._runtime, paths, plan.backends)
        for number, transformer in transformers.items():
            # The plan allows for this job's LoRAs only.
            transformer.drop_loras(unless_among=[phase.loras for phase in self._phases if phase.expert == number])
        for number, transformer in transformers.items():
            if transformer in self._models.placed:
                self._place_blocks(transformer, number, self._monitor, load_to=())
        return transformers

    def load(self, expert: int) -> dict[int, Transformer]:
        """As `make_room_for`, and then loads the expert's blocks."""
        transformers = self.make_room_for(expert)
        self._place_blocks(transformers[expert], expert, self._monitor)
        return transformers

    @contextmanager
    def loading_ahead(self) -> Iterator[None]:
        """Loads blocks and starts the GPU's libraries, on threads, for as long as the `with` block lasts.

        The resident blocks go first, because the others may still load while the first expert denoises.
        """
        plan = self._budget.plan
        transformers = self.make_room_for(self._phases[0].expert)

        def load(monitor: Monitor) -> None:
            for load_to in ([Place.DEVICE], EVERY_PLACE):
                for expert, transformer in transformers.items():
                    self._place_blocks(transformer, expert, monitor, load_to)

        with _meanwhile(load), Background("warm-up") as thread:
            if plan.machine.capability:
                thread.submit(partial(warm_up, self._models.device, load_kernels(plan.backends.fused)))
            yield

    def denoise(self, phase: Phase, denoiser: Denoising, on_ready: OnReady, on_step: OnStep) -> None:
        """Takes the phase's remaining steps."""
        self.denoise_portion(phase, denoiser, on_ready, on_step, Portion())

    def denoise_portion(
        self, phase: Phase, denoiser: Denoising, on_ready: OnReady, on_step: OnStep, portion: Portion
    ) -> None:
        """As `denoise`, computing only this rank's portion of the tokens and passes."""
        plan = self._budget.plan
        transformers = self.load(phase.expert)
        transformer = transformers[phase.expert]
        upcoming = self._experts_to_load(phase, transformers)
        upcoming_files = [file for expert in upcoming for file in weight_files(self.paths[expert])]
        to_copy = {expert: transformers[expert] for expert in upcoming if expert in transformers}
        with (
            self._monitor.timed("setup"),
            self._budget.enforced(),
            self._running(transformer, phase) as model,
            reading_ahead(upcoming_files, plan.spare_ram()),
            _meanwhile(partial(self._copy_to_ram, to_copy)),
        ):
            execution = self._execution(transformer, portion)
            on_ready()
            with self._monitor.timed("denoise"):
                denoiser.run(model, execution, phase.steps, on_step)

    def _place_blocks(
        self, transformer: Transformer, expert: int, monitor: Monitor, load_to: Collection[Place] = EVERY_PLACE
    ) -> None:
        """Puts each block where the plan wants it: on the device, in RAM, or in its file. See `BlockStore.arrange`."""
        with monitor.timed("load"), self._budget.enforced():
            self._arrange(transformer, expert, monitor, load_to)

    def _copy_to_ram(self, transformers: dict[int, Transformer], monitor: Monitor) -> None:
        """Loads those blocks that take none of the device's time or memory, which another expert is using."""
        for expert, transformer in transformers.items():
            if not any(source.needs_converting for source in transformer.sources):
                self._arrange(transformer, expert, monitor, [Place.PINNED, Place.PAGEABLE])

    def _arrange(self, transformer: Transformer, expert: int, monitor: Monitor, load_to: Collection[Place]) -> None:
        plan = self._budget.plan
        if plan.machine.offload == "mmgp":
            return
        self._models.placed.add(transformer)  # before loading, since a failed load may still hold memory
        share = plan.share(expert)
        transformer.store.arrange(share.resident, share.pinned, monitor, share.pageable, load_to)

    def _experts_to_load(self, phase: Phase, transformers: dict[int, Transformer]) -> list[int]:
        """The later experts that have never been wholly loaded."""
        loaded = [expert for expert, transformer in transformers.items() if transformer.store.was_loaded]
        return [expert for expert in self.paths if expert > phase.expert and expert not in loaded]

    def _running(self, transformer: Transformer, phase: Phase) -> AbstractContextManager[Any]:
        machine = self._budget.plan.machine
        if machine.offload == "mmgp":
            return transformer.running_under_mmgp(machine.profile, phase.loras, self._monitor)
        return transformer.running(phase.loras, self._monitor)

    def _execution(self, transformer: Transformer, portion: Portion) -> Execution:
        """How the blocks are to run under the current plan."""
        backends = self._budget.plan.backends
        memory = self._budget.plan.memory
        attention = portion.attention(
            Attention(backends.attention, self._monitor.notice, self.attention_modes, backends.attention_shape)
        )
        return Execution(
            kernels=load_kernels(backends.fused, backends.matmul_shape),
            attention=attention,
            graphs=self._graphs(attention),
            chunk=portion.chunk(memory.chunk),
            together=memory.together,
            between_blocks=paced(transformer.store.link, self._monitor.check),
            portion=portion,
            contexts={} if memory.keeps_text_keys else None,
            driving_cache=self._budget.plan.needs.driving_cache,
        )

    def _graphs(self, attention: Attention) -> Eager:
        if not self._budget.plan.needs.graphs:
            return Eager()
        if not attention.graph_safe(self._models.device):
            self._monitor.notice(f'Graphs are off, because attention "{attention.mode}" is not safe to record.')
            return Eager()
        return Graphs()


@contextmanager
def _meanwhile(load: Callable[[Monitor], None]) -> Iterator[None]:
    """Runs `load` on a thread. Its monitor cancels it when the `with` block ends: what is left loads when needed."""
    stop = Event()

    def load_until_stopped() -> None:
        with suppress(Cancelled):
            load(Monitor(is_cancelled=stop.is_set))

    with Background("loader") as loader:
        loader.submit(load_until_stopped)
        try:
            yield
        finally:
            stop.set()
