"""Denoising on several ranks under torchrun.

Rank 0 runs the job as it would alone, and sends each phase to the other ranks so that they take part in it. Only rank 0
reads jobs, draws seeds, plans, downloads, encodes, decodes and saves, so the ranks never race for a file.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from models.family import Files
from models.registry import FAMILIES
from models.runtime import Denoising, Runtime
from reelwright.plan.planner import Plan
from reelwright.render.budget import Budget
from reelwright.render.model_cache import ModelCache
from reelwright.render.transformers import OnReady, OnStep, Transformers
from shared.memory.device import release
from shared.monitor import Monitor
from shared.parallel.rank_groups import RankGroups
from shared.parallel.split import Split
from shared.parallel.world import World, joined_world
from shared.sampling.phases import Phase


@dataclass(frozen=True)
class PhaseRequest:
    """What rank 0 sends to the other ranks: all that they need to join in one phase."""

    runtime: Runtime
    files: Files
    plan: Plan
    phases: Sequence[Phase]
    phase: Phase
    denoiser: Denoising


class DistributedTransformers(Transformers):
    """Rank 0's transformers, which share each phase with the other ranks."""

    def denoise(self, phase: Phase, denoiser: Denoising, on_ready: OnReady, on_step: OnStep) -> None:
        plan = self._budget.plan
        world = joined_world()
        if plan.memory.mapped:
            self.load(phase.expert)  # this may write blocks to the disk cache, which the other ranks then read
        denoiser.restore(denoiser.state())  # moves it to the CPU, in case a failed step left it on the device
        world.order(PhaseRequest(self._runtime, self._files, plan, self._phases, phase, denoiser))
        groups = _rank_groups(world, plan)
        with groups.working(self._monitor):
            self.denoise_portion(phase, denoiser, on_ready, on_step, Split(groups, denoiser.tokens))


def follow(world: World) -> None:
    """The main loop of every rank but 0. It serves requests until rank 0 has no more jobs."""
    for family in FAMILIES.values():
        family.import_runtime()  # now, while rank 0 is busy, and not as the first request is unpickled
    models = None
    while request := world.order():
        device = request.plan.machine.ranks[world.rank].device
        models = models or ModelCache(device)
        if models.device.type == "cuda":
            torch.cuda.set_device(models.device)  # or CUDA would take memory on the first card too
        _serve(request, world, models)
        release(models.device)
    world.leave()


def _serve(request: PhaseRequest, world: World, models: ModelCache) -> None:
    """Computes this rank's portion of one phase."""
    machine = replace(request.plan.machine, device=str(models.device))
    plan = replace(request.plan, machine=machine)
    monitor = Monitor()
    budget = Budget(plan, models.device, monitor)
    groups = _rank_groups(world, plan)
    try:
        with groups.working(monitor):
            transformers = Transformers(request.runtime, request.files, request.phases, models, budget, monitor)
            portion = Split(groups, request.denoiser.tokens)
            transformers.denoise_portion(request.phase, request.denoiser, lambda: None, lambda estimate: None, portion)
    except Exception:
        if world.lost:  # otherwise rank 0 has been told of the error, and decides what comes next
            raise


def _rank_groups(world: World, plan: Plan) -> RankGroups:
    return RankGroups(world, plan.workload.layout, plan.machine.own_cards)
