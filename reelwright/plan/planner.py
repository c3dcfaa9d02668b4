"""How a job will run: a function of the job, the model's shapes and the machine, made before any weight loads."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from importlib.util import find_spec
from itertools import accumulate
from math import ceil
from typing import NamedTuple

from models.wan.footprint import Footprint
from reelwright.catalogue.model import Model
from reelwright.job.options import ResolvedJob
from reelwright.plan import time_estimate as timings
from reelwright.plan.backends import Backends, choose
from reelwright.plan.calculated_time import calculated_seconds
from reelwright.plan.cards import find_card
from reelwright.plan.machine import Machine
from reelwright.plan.workload import BYTES, Workload, resized, workload_of
from shared.errors import UserError, how_to_install
from shared.memory.plan import GIB, Budget, MemoryPlan, fit

# Below this many operations, a fast card computes a block in less time than Python takes to launch it.
LAUNCH_BOUND_OPERATIONS = 10**12
PASSES_THAT_REPAY_RECORDING = 8
SHRINK = 0.85
PLANNED_FOR_A_CPU = "This was planned for a CPU. To plan for a card, use --dry-run --card NAME, like rtx4070."


class Share(NamedTuple):
    """How many of one expert's blocks live in each kind of memory. The rest stay in their files."""

    resident: int
    pinned: int
    pageable: int


@dataclass(frozen=True)
class Plan:
    machine: Machine
    backends: Backends
    needs: Footprint
    memory: MemoryPlan
    workload: Workload

    @property
    def attention(self) -> str:
        if not (sparse := self.workload.approximations.sparsity):
            return self.backends.attention
        return f"{sparse.mode}+{self.backends.attention}" if sparse.dense_steps or sparse.dense_layers else sparse.mode

    @property
    def notices(self) -> tuple[str, ...]:
        unavailable = self.machine.graphs == "on" and not self.needs.graphs
        graphs = ("Graphs are off: they need CUDA, and our own offloading.",) * unavailable
        if self.workload.layout.splits_tokens and _wants_graphs(self.workload, self.machine):
            graphs = ("Graphs are off: they cannot record the exchange of tokens between ranks.",)
        elif self.backends.unrecordable and _wants_graphs(self.workload, self.machine):
            graphs = (f"Graphs are off, because {self.backends.unrecordable}.",)
        return self.backends.notices + self.workload.notices + graphs

    def share(self, expert: int) -> Share:
        """Two experts that stay loaded side by side get half of each kind of memory."""
        memory = self.memory
        totals = accumulate((memory.resident, memory.pinned, memory.pageable))
        if self.needs.experts > 1:
            on_card, with_pinned, with_pageable = ((total + 1 - expert) // 2 for total in totals)
        else:
            on_card, with_pinned, with_pageable = totals
        return Share(on_card, with_pinned - on_card, with_pageable - with_pinned)

    def spare_ram(self) -> int:
        """For reading the second expert's file while the first runs."""
        budget, memory = self.machine.budget, self.memory
        if memory.mapped and self.needs.experts == 1:
            return 0  # the system's cache is better spent on those blocks
        second = self.share(1) if self.needs.experts > 1 else Share(0, 0, 0)
        its_own = (second.pinned + second.pageable + second.resident * budget.unified) * self.needs.block_bytes
        return its_own + (budget.vram - memory.vram if budget.unified else budget.ram - memory.ram)

    def smaller(self) -> "Plan | None":
        """The plan to go on with after running out of memory."""
        needs = replace(self.needs, graphs=False)
        budget = replace(self.machine.budget, vram=int(self.memory.vram * SHRINK))
        if budget.pinnable and self.memory.pinned_bytes:  # Windows reports too much pinned RAM as a full card
            budget = replace(budget, pinnable=int(self.memory.pinned_bytes * SHRINK))
        fitted = _fit(needs, self.machine, budget)
        return replace(self, needs=fitted[0], memory=fitted[1]) if fitted else None

    def pinning_at_most(self, limit: int | None) -> "Plan":
        """The plan to go on with after the driver has refused to pin RAM. It uses the card as this one does."""
        budget = self.machine.budget
        if limit is None or (budget.pinnable is not None and budget.pinnable <= limit):
            return self
        machine = replace(self.machine, budget=replace(budget, pinnable=limit))  # plans made from this one keep to it
        if self.memory.pinned_bytes <= limit:
            return replace(self, machine=machine)
        fitted = _fit(self.needs, machine, replace(machine.budget, vram=self.memory.vram))
        return replace(self, machine=machine, needs=fitted[0], memory=fitted[1]) if fitted else self

    def seconds(self) -> float | None:
        """For denoising and decoding, once this card has done work like it. Calculated for a card that is not here."""
        if self.machine.described:
            return calculated_seconds(
                find_card(self.machine.name), self.workload, self.backends, self.needs, self.memory
            )
        total = 0.0
        for kind, operations, repeats in self._work().values():
            if (each := timings.estimate(kind, operations)) is None:
                return None
            total += each * repeats
        return total

    def record_times(self, seconds: Mapping[str, float]) -> None:
        for stage, (kind, operations, repeats) in self._work().items():
            if repeats:
                timings.record(kind, operations, seconds[stage] / repeats)

    def _work(self) -> dict[str, tuple[str, int, float]]:
        """By stage: its kind, its size, and how often it is done."""
        needs, card, backends = self.needs, self.machine.name, self.backends
        one_pass = f"{card}, {backends.attention}, {backends.precision}{', from disk' if self.memory.mapped else ''}"
        one_pass = ", ".join(filter(None, [one_pass, *self.workload.approximations.describe(), self._ranks]))
        windows, passes = self.workload.windows, self.workload.passes
        return {
            "denoise": (one_pass, needs.blocks // needs.experts * needs.block_operations, windows * passes),
            "decode": (f"{card}, decode, {backends.vae}", needs.decode_operations, windows),
        }

    @property
    def _ranks(self) -> str:
        devices = ", ".join(rank.device for rank in self.machine.ranks)
        return devices and f"{len(self.machine.ranks)} ({devices}), with {self.workload.layout.describe()}"

    def describe(self) -> str:
        machine, memory, budget = self.machine, self.memory, self.machine.budget
        in_ram = memory.pinned + memory.pageable
        blocks = f"{memory.resident} resident, {in_ram} streamed from RAM, {memory.mapped} from disk"
        used = f"{memory.vram / GIB:.1f} of {budget.vram / GIB:.1f} GiB"
        if not budget.unified:
            used += f" VRAM, {memory.ram / GIB:.1f} of {budget.ram / GIB:.1f} GiB RAM"
        if memory.pinned_bytes:
            used += f", of which {memory.pinned_bytes / GIB:.1f} GiB pinned"
        if self.workload.needs.experts > 1:
            blocks += ", of both experts" if self.needs.experts > 1 else ", of each expert in its turn"
        if machine.offload == "mmgp":
            blocks, used = f"moved by mmgp, profile {machine.profile}", "up to mmgp"
        approximations = "".join(f"Shortcut: {part}\n" for part in self.workload.approximations.describe())
        ranks = self._ranks and f"Ranks: {self._ranks}. What follows is for each: all hold every block\n"
        return (
            f"{machine.title}: attention {self.attention}, precision {self.backends.precision}, "
            f"graphs {'on' if self.needs.graphs else 'off'}\n{approximations}{ranks}"
            f"Blocks: {blocks}{'; the guidance passes run together' if memory.together else ''}\n"
            f"Chunks of {memory.chunk:,} of {self.needs.tokens:,} tokens; "
            f"decoding {'whole frames' if memory.strips == 1 else f'in {memory.strips} strips'}\n"
            f"Memory: {used}\n"
            f"Time: {self._time()}"
        )

    def _time(self) -> str:
        if (seconds := self.seconds()) is None:
            return "not measured yet"
        time = f"about {timedelta(seconds=ceil(seconds))}"
        if not self.machine.described:
            return time
        approximations = ", less what the shortcuts save" if self.workload.approximations.describe() else ""
        return f"{time} to denoise and decode{approximations}; calculated from the card's rates, not measured"


def make_plan(job: ResolvedJob, model: Model, machine: Machine) -> Plan:
    backends = choose(job, machine)
    if machine.offload == "mmgp":
        _require_mmgp(machine, backends)
    workload = workload_of(job, model, backends, machine)
    needs, fitted = workload.needs, _fit(workload.needs, machine, machine.budget)
    if _wants_graphs(workload, machine) and not workload.layout.splits_tokens and not backends.unrecordable:
        recorded = replace(needs, graphs=True)
        with_graphs = _fit(recorded, machine, machine.budget)
        # Recordings take memory, and `auto` gives up no resident block for them.
        if machine.graphs == "on" or (fitted and with_graphs and with_graphs[1].resident == fitted[1].resident):
            needs, fitted = recorded, with_graphs
    if not fitted and machine.parallel == "auto" and workload.layout.teams > 1:
        with suppress(UserError):  # one team holds half as many tokens on each rank
            return make_plan(job, model, replace(machine, parallel="ulysses"))
    if not fitted:
        raise UserError(_refusal(job, model, needs, machine))
    return Plan(machine, backends, *fitted, workload)


def _fit(needs: Footprint, machine: Machine, budget: Budget) -> tuple[Footprint, MemoryPlan] | None:
    """Two experts stay loaded side by side if that is worth it; otherwise each has its turn."""
    footage = needs.footage_bytes
    rest = replace(budget, vram=budget.vram - footage * budget.unified, ram=budget.ram - footage)
    for held in dict.fromkeys((needs, replace(needs, experts=1))):
        memory = fit(held, rest, may_stream=machine.offload != "off")
        if memory and (held.experts == 1 or _worth_keeping_both(held, memory, machine)):
            vram, ram = memory.vram + footage * budget.unified, memory.ram + footage
            keeps = memory.keeps_text_keys and machine.offload != "mmgp"  # which brings in weights only for a call
            return held, replace(memory, vram=vram, ram=ram, keeps_text_keys=keeps)
    return None


def _worth_keeping_both(needs: Footprint, memory: MemoryPlan, machine: Machine) -> bool:
    """Experts that take turns are both read whole for every clip. Side by side, only the blocks on disk are read."""
    if machine.offload == "mmgp" or (machine.budget.unified and memory.mapped):
        return False
    reads_a_step = memory.mapped / needs.experts * (1 if memory.together else needs.passes)
    return reads_a_step * needs.steps <= needs.blocks / 2  # half, as the system may cache some of the turns' reading


def _wants_graphs(workload: Workload, machine: Machine) -> bool:
    if not machine.device.startswith("cuda") or machine.offload == "mmgp" or machine.graphs == "off":
        return False
    repays = workload.passes >= PASSES_THAT_REPAY_RECORDING * workload.phases and machine.capability is not None
    return machine.graphs == "on" or (repays and workload.needs.block_operations < LAUNCH_BOUND_OPERATIONS)


def _require_mmgp(machine: Machine, backends: Backends) -> None:
    if not machine.described and find_spec("mmgp") is None:
        raise UserError(f'offload "mmgp" needs that package. {how_to_install("mmgp")}, or use --offload auto.')
    if not machine.device.startswith("cuda") or BYTES[backends.precision] != 2:
        raise UserError('offload "mmgp" needs a CUDA card and 16-bit precision. Use --offload auto.')


def _refusal(job: ResolvedJob, model: Model, needs: Footprint, machine: Machine) -> str:
    budget, multiple = machine.budget, model.definition.size_multiple
    length, most = ("window", job.window) if job.frames > job.window else ("frames", job.frames)

    def fits(frames: int, width: int, height: int) -> bool:
        shorter = resized(needs, job.model_copy(update={length: frames, "size": f"{width}x{height}"}))
        return _fit(shorter, machine, budget) is not None

    def scaled(percent: int) -> tuple[int, int]:
        width, height = (max(side * percent // 100 // multiple, 1) * multiple for side in (job.width, job.height))
        return width, height

    size = next((scaled(percent) for percent in range(98, 0, -2) if fits(most, *scaled(percent))), None)
    lengths = range(most, job.overlap if length == "window" else 0, -needs.vae.time_stride)
    frames = next((frames for frames in lengths if fits(frames, job.width, job.height)), None)
    nearest = [f"--size {size[0]}x{size[1]}"] if size else []
    nearest += [f"--{length} {frames}"] if frames else []
    way_out = (
        f"The nearest that fits is {' or '.join(nearest)}." if nearest else "No size would: choose a smaller model."
    )
    memory = f"{budget.vram / GIB:.1f} GiB" + (
        "" if budget.unified else f" of VRAM and {budget.ram / GIB:.1f} GiB of RAM"
    )
    hint = " Or allow streaming with --offload auto." if machine.offload == "off" else ""
    cpu = f" {PLANNED_FOR_A_CPU}" if machine.device == "cpu" else ""
    return f"{model.id} at {job.size} and {most} frames does not fit in {memory}. {way_out}{hint}{cpu}"
