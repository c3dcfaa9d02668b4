"""The plan of a job: its backends, and where its weights and tensors will live. It is made before any weight loads."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import NamedTuple

from models.footprint import Footprint
from reelwright.catalogue.model import Model
from reelwright.job.options import ResolvedJob
from reelwright.plan.backends import Backends, choose
from reelwright.plan.fitting import does_not_fit, fit_job
from reelwright.plan.machine import Machine
from reelwright.plan.workload import BYTES, Workload, workload_of
from shared.errors import UserError, how_to_install
from shared.measurements import Measurements
from shared.memory.plan import MemoryPlan

# Below this many operations, a fast card computes a block in less time than Python takes to launch it.
LAUNCH_BOUND_OPERATIONS = 10**12
# The fewest transformer passes per phase for which CUDA graphs pay off. Each phase captures its own.
PASSES_THAT_REPAY_RECORDING = 8
SHRINK = 0.85  # the share of its memory that a plan keeps after an out-of-memory error


class Share(NamedTuple):
    """How many of one expert's blocks live in each kind of memory. The rest stay in their files."""

    resident: int
    pinned: int
    pageable: int


@dataclass(frozen=True)
class Plan:
    """How one job runs on one machine. `describe.py` puts it into words, and `time_estimate.py` gives its time."""

    machine: Machine
    backends: Backends
    needs: Footprint  # as planned: with or without CUDA graphs, and with the experts that stay loaded together
    memory: MemoryPlan
    workload: Workload
    measurements: Measurements = field(compare=False, repr=False)  # those that it was made from

    @property
    def attention(self) -> str:
        """The attention modes that will run, such as "int8" or "sol+int8"."""
        sparsity = self.workload.approximations.sparsity
        if not sparsity:
            return self.backends.attention
        if sparsity.dense_steps or sparsity.dense_layers:
            return f"{sparsity.mode}+{self.backends.attention}"
        return sparsity.mode

    @property
    def notices(self) -> tuple[str, ...]:
        notices = self.backends.notices + self.workload.notices
        if why_no_graphs := self._why_no_graphs():
            notices += (why_no_graphs,)
        return notices

    def _why_no_graphs(self) -> str | None:
        """A notice for a job that wants CUDA graphs and cannot have them."""
        if _wants_graphs(self.workload, self.machine):
            if self.workload.layout.splits_tokens:
                return "Graphs are off: they cannot record the exchange of tokens between ranks."
            if self.backends.unrecordable:
                return f"Graphs are off, because {self.backends.unrecordable}."
        if self.machine.graphs == "on" and not self.needs.graphs:
            return "Graphs are off: they need CUDA, and our own offloading."
        return None

    def share(self, expert: int) -> Share:
        """How many of an expert's blocks go in VRAM, pinned RAM and pageable RAM. Two loaded experts get half each."""
        memory = self.memory
        if self.needs.experts == 1:
            return Share(memory.resident, memory.pinned, memory.pageable)
        # Halve the running totals, so that the odd blocks do not all go to the first expert.
        totals = accumulate((memory.resident, memory.pinned, memory.pageable))
        on_card, with_pinned, with_pageable = ((total + 1 - expert) // 2 for total in totals)
        return Share(on_card, with_pinned - on_card, with_pageable - with_pinned)

    def spare_ram(self) -> int:
        """The bytes of RAM in which the second expert's file may be read ahead while the first expert runs."""
        budget = self.machine.budget
        unplanned = budget.vram - self.memory.vram if budget.unified else budget.ram - self.memory.ram
        if self.needs.experts == 1:
            return 0 if self.memory.mapped else unplanned  # memory-mapped blocks need the page cache more
        second = self.share(1)
        blocks_in_ram = second.pinned + second.pageable
        if budget.unified:
            blocks_in_ram += second.resident
        return unplanned + blocks_in_ram * self.needs.block_bytes

    def smaller(self) -> "Plan | None":
        """The plan to go on with after an out-of-memory error, or None if nothing smaller fits."""
        needs = replace(self.needs, graphs=False)
        budget = replace(self.machine.budget, vram=int(self.memory.vram * SHRINK))
        if budget.pinnable and self.memory.pinned_bytes:  # Windows reports too much pinned RAM as a full card
            budget = replace(budget, pinnable=int(self.memory.pinned_bytes * SHRINK))
        fitted = fit_job(needs, self.machine, budget)
        return replace(self, needs=fitted.needs, memory=fitted.memory) if fitted else None

    def pinning_at_most(self, limit: int | None) -> "Plan":
        """This plan with at most `limit` bytes of pinned RAM and no extra VRAM, for when the driver refuses to pin."""
        budget = self.machine.budget
        if limit is None or (budget.pinnable is not None and budget.pinnable <= limit):
            return self
        machine = replace(self.machine, budget=replace(budget, pinnable=limit))  # plans made from this one keep to it
        if self.memory.pinned_bytes <= limit:
            return replace(self, machine=machine)
        fitted = fit_job(self.needs, machine, replace(machine.budget, vram=self.memory.vram))
        return replace(self, machine=machine, needs=fitted.needs, memory=fitted.memory) if fitted else self


def make_plan(job: ResolvedJob, model: Model, machine: Machine, measurements: Measurements) -> Plan:
    """Plans a job, or raises UserError if it cannot run. The result depends on the four arguments alone."""
    backends = choose(job, machine, measurements)
    if machine.offload == "mmgp":
        _require_mmgp(job, machine, backends, measurements)
    workload = workload_of(job, model, backends, machine)
    needs = workload.needs
    fitted = fit_job(needs, machine, machine.budget)

    if _wants_graphs(workload, machine) and not workload.layout.splits_tokens and not backends.unrecordable:
        needs_with_graphs = replace(needs, graphs=True)
        with_graphs = fit_job(needs_with_graphs, machine, machine.budget)
        # Graphs take VRAM. `auto` uses them only if as many blocks still fit on the GPU.
        costs_no_block = fitted and with_graphs and with_graphs.memory.resident == fitted.memory.resident
        if machine.graphs == "on" or costs_no_block:
            needs = needs_with_graphs
            fitted = with_graphs

    if fitted:
        return Plan(machine, backends, fitted.needs, fitted.memory, workload, measurements)
    if machine.parallel == "auto" and workload.layout.teams > 1:
        with suppress(UserError):  # as one team, the ranks hold half as many tokens each
            return make_plan(job, model, replace(machine, parallel="ulysses"), measurements)
    raise UserError(does_not_fit(job, model, needs, machine))


def _wants_graphs(workload: Workload, machine: Machine) -> bool:
    """Whether CUDA graphs are asked for or, under `auto`, would save time."""
    if not machine.device.startswith("cuda") or machine.offload == "mmgp" or machine.graphs == "off":
        return False
    if machine.graphs == "on":
        return True
    is_nvidia = machine.capability is not None
    repays_recording = workload.passes >= PASSES_THAT_REPAY_RECORDING * workload.phases
    is_launch_bound = workload.needs.block_operations < LAUNCH_BOUND_OPERATIONS
    return is_nvidia and repays_recording and is_launch_bound


def _require_mmgp(job: ResolvedJob, machine: Machine, backends: Backends, measurements: Measurements) -> None:
    """Raises UserError unless the mmgp package can do this job's offloading."""
    if job.driving_video:
        raise UserError('offload "mmgp" cannot run a driving video\'s stream. Use --offload auto.')
    if not machine.described and "mmgp" not in measurements.installed:
        raise UserError(f'offload "mmgp" needs that package. {how_to_install("mmgp")}, or use --offload auto.')
    if not machine.device.startswith("cuda") or BYTES[backends.precision] != 2:
        raise UserError('offload "mmgp" needs a CUDA card and 16-bit precision. Use --offload auto.')
