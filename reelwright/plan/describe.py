"""A plan in words, for a dry run and for the web page."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from math import ceil

from reelwright.plan.parallel import describe_ranks
from reelwright.plan.planner import Plan
from reelwright.plan.time_estimate import estimate_seconds
from shared.memory.plan import GIB


@dataclass(frozen=True)
class Description:
    """The lines that describe a plan."""

    details: tuple[str, ...]  # how the job runs: backends, approximations, ranks, blocks and chunks
    memory: str
    time: str

    def text(self) -> str:
        return "\n".join([*self.details, self.memory, self.time])


def describe(*shot_plans: Plan) -> Description:
    """Describes a job by its largest shot, with the time of them all."""
    plan = max(shot_plans, key=lambda plan: plan.needs.tokens)
    details = [f"{plan.machine.title}: {_backends(plan)}"]
    details += [f"Shortcut: {part}" for part in plan.workload.approximations.describe()]
    if plan.machine.ranks:
        ranks = describe_ranks(plan.machine, plan.workload.layout)
        details.append(f"Ranks: {ranks}. The figures below are per GPU")
    details.append(f"Blocks: {_blocks(plan)}")
    details.append(_chunks_and_strips(plan))
    details += plan.needs.details()
    return Description(tuple(details), memory=f"Memory: {_memory(plan)}", time=f"Time: {_time(plan, shot_plans)}")


def _backends(plan: Plan) -> str:
    graphs = "on" if plan.needs.graphs else "off"
    return f"attention {plan.attention}, precision {plan.backends.precision}, graphs {graphs}"


def _blocks(plan: Plan) -> str:
    memory = plan.memory
    if plan.machine.offload == "mmgp":
        text = f"moved by mmgp, profile {plan.machine.profile}"
    else:
        in_ram = memory.pinned + memory.pageable
        text = f"{memory.resident} resident, {in_ram} streamed from RAM, {memory.mapped} from disk"
        if plan.workload.needs.experts > 1:
            text += ", of both experts" if plan.needs.experts > 1 else ", of each expert in its turn"
    if memory.together:
        text += "; the guidance passes run together"
    return text


def _chunks_and_strips(plan: Plan) -> str:
    strips = plan.memory.strips
    decoding = "whole frames" if strips == 1 else f"in {strips} strips"
    return f"Chunks of {plan.memory.chunk:,} of {plan.needs.tokens:,} tokens; decoding {decoding}"


def _memory(plan: Plan) -> str:
    if plan.machine.offload == "mmgp":
        return "up to mmgp"
    memory = plan.memory
    budget = plan.machine.budget
    text = f"{memory.vram / GIB:.1f} of {budget.vram / GIB:.1f} GiB"
    if not budget.unified:
        text += f" VRAM, {memory.ram / GIB:.1f} of {budget.ram / GIB:.1f} GiB RAM"
    if memory.pinned_bytes:
        text += f", of which {memory.pinned_bytes / GIB:.1f} GiB pinned"
    return text


def _time(plan: Plan, shot_plans: Sequence[Plan]) -> str:
    seconds = estimate_seconds(*shot_plans)
    if seconds is None:
        return "not measured yet"
    text = f"about {timedelta(seconds=ceil(seconds))}"
    if plan.machine.described:
        text += " to denoise and decode"
        if plan.workload.approximations.describe():
            text += ", less what the shortcuts save"
        text += "; calculated from the card's rates, not measured"
    return text
