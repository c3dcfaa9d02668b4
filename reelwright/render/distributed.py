"""Denoising on several ranks. Rank 0 runs the job as it would alone, and sends the others each phase to take part in.

So only rank 0 reads jobs, draws seeds, plans, downloads, encodes, saves and decodes: there is nothing to race for.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from models.family import Files
from models.wan.config import TransformerConfig
from models.wan.denoise import Denoiser
from reelwright.plan.planner import Plan
from reelwright.render.encoders import Workshop
from reelwright.render.model_cache import Loaded
from reelwright.render.transformers import Transformers
from shared.memory.device import release
from shared.monitor import Monitor
from shared.parallel.crew import RankGroups
from shared.parallel.split import Split
from shared.parallel.world import World, joined_world
from shared.sampling.phases import Phase


@dataclass(frozen=True)
class PhaseRequest:
    files: Files
    plan: Plan
    config: TransformerConfig
    phases: Sequence[Phase]
    phase: Phase
    denoiser: Denoiser


class LeadingExperts(Transformers):
    def run(
        self, phase: Phase, denoiser: Denoiser, on_ready: Callable[[], None], on_step: Callable[[Tensor], None]
    ) -> None:
        shop, world = self._shop, joined_world()
        if shop.plan.memory.mapped:  # those blocks may have to be written to the cache, which the others then read
            self.bring_in(phase.expert)
        denoiser.restore(denoiser.state())  # to the CPU, where a step that failed has not left it
        world.order(PhaseRequest(shop.files, shop.plan, self._config, self._phases, phase, denoiser))
        crew = _crew(world, shop.plan)
        with crew.working(shop.monitor):
            self.run_portion(phase, denoiser, on_ready, on_step, Split(crew, denoiser.tokens))


def follow(world: World) -> None:
    """The life of every other rank."""
    loaded = None
    while order := world.order():
        device = torch.device(order.plan.machine.ranks[world.rank].device)
        if device.type == "cuda":
            torch.cuda.set_device(device)  # or CUDA would take memory on the first card too
        loaded = loaded or Loaded(device)
        _obey(order, world, loaded)
        release(device)
    world.leave()


def _obey(order: PhaseRequest, world: World, loaded: Loaded) -> None:
    plan = replace(order.plan, machine=replace(order.plan.machine, device=str(loaded.device)))
    shop, crew = Workshop(order.files, plan, loaded, Monitor()), _crew(world, plan)
    try:
        with crew.working(shop.monitor):
            experts, split = Transformers(shop, order.config, order.phases), Split(crew, order.denoiser.tokens)
            experts.run_portion(order.phase, order.denoiser, lambda: None, lambda estimate: None, split)
    except Exception:
        if world.lost:  # otherwise rank 0 has the fault too, and decides what comes next
            raise


def _crew(world: World, plan: Plan) -> RankGroups:
    return RankGroups(world, plan.workload.layout, plan.machine.own_cards)
