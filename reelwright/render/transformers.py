"""A job's one or two transformers, each brought in for its phases within the plan's memory."""

from collections.abc import Callable, Sequence
from pathlib import Path

from torch import Tensor

from models.wan.config import TransformerConfig
from models.wan.denoise import Denoiser
from models.wan.loading import LoadedTransformer
from reelwright.render.encoders import Workshop
from shared.attention.router import Attention
from shared.execution import Execution
from shared.memory.device import paced
from shared.memory.graphs import Eager, Graphs
from shared.memory.read_ahead import reading_ahead
from shared.parallel.portion import Portion
from shared.sampling.phases import Phase
from shared.weights.header import weight_files


class Transformers:
    def __init__(self, shop: Workshop, config: TransformerConfig, phases: Sequence[Phase]) -> None:
        self._shop, self._config, self._phases = shop, config, phases
        files = shop.files["transformer"], shop.files.get("transformer_low") or shop.files["transformer"]
        self.paths: dict[int, Path] = {phase.expert: files[phase.expert] for phase in phases}
        self.ran: set[str] = set()  # attention modes

    def make_way(self, expert: int) -> dict[int, LoadedTransformer]:
        """Lets go of what may not stay beside this expert, and brings what stays within the plan."""
        shop = self._shop
        kept = list(self.paths) if shop.plan.needs.experts > 1 else [expert]
        paths = {number: self.paths[number] for number in kept}
        transformers = shop.loaded.transformers(paths, self._config, shop.plan.backends)
        for number, transformer in transformers.items():
            if transformer in shop.loaded.placed:
                self._place(transformer, number)
        return transformers

    def bring_in(self, expert: int) -> dict[int, LoadedTransformer]:
        transformers = self.make_way(expert)
        self._place(transformers[expert], expert)
        return transformers

    def run(
        self, phase: Phase, denoiser: Denoiser, on_ready: Callable[[], None], on_step: Callable[[Tensor], None]
    ) -> None:
        self.run_portion(phase, denoiser, on_ready, on_step, Portion())

    def run_portion(
        self,
        phase: Phase,
        denoiser: Denoiser,
        on_ready: Callable[[], None],
        on_step: Callable[[Tensor], None],
        portion: Portion,
    ) -> None:
        shop, monitor = self._shop, self._shop.monitor
        machine, memory, transformers = shop.plan.machine, shop.plan.memory, self.bring_in(phase.expert)
        transformer = transformers[phase.expert]
        coming = [
            file
            for number, path in self.paths.items()
            if number > phase.expert and (number not in transformers or transformers[number] not in shop.loaded.placed)
            for file in weight_files(path)
        ]
        running = (
            transformer.running_under_mmgp(machine.profile, phase.loras, monitor)
            if machine.offload == "mmgp"
            else transformer.running(phase.loras, monitor)
        )
        backends = shop.plan.backends
        attention = portion.attention(Attention(backends.attention, monitor.notice, self.ran, backends.attention_shape))
        with shop.within_budget(), running as model, reading_ahead(coming, shop.plan.spare_ram()):
            pace = paced(transformer.store.link, monitor.check)
            graphs, chunk = self._graphs(attention), portion.chunk(memory.chunk)
            contexts: dict[tuple[int, int], Tensor] | None = {} if memory.keeps_text_keys else None
            execution = Execution(
                shop.kernels, attention, graphs, chunk, memory.together, pace, None, portion, contexts
            )
            on_ready()
            with monitor.timed("denoise"):
                denoiser.run(model, execution, phase.steps, on_step)

    def _place(self, transformer: LoadedTransformer, expert: int) -> None:
        shop = self._shop
        if shop.plan.machine.offload != "mmgp":
            shop.loaded.placed.add(transformer)  # first, as even a load that fails holds memory
            share = shop.plan.share(expert)
            with shop.monitor.timed("load"), shop.within_budget():
                transformer.store.arrange(share.resident, share.pinned, shop.monitor, share.pageable)

    def _graphs(self, attention: Attention) -> Eager:
        if not self._shop.plan.needs.graphs:
            return Eager()
        if not attention.graph_safe(self._shop.loaded.device):
            self._shop.monitor.notice(f'Graphs are off, because attention "{attention.mode}" is not safe to record.')
            return Eager()
        return Graphs()
