"""Fits a job into a machine's memory, and finds the nearest job that would fit when it does not."""

from dataclasses import replace
from typing import NamedTuple

from models.footprint import Footprint
from reelwright.catalogue.model import Model
from reelwright.job.options import ResolvedJob
from reelwright.plan.machine import Machine
from reelwright.plan.workload import resized
from shared.memory.plan import FULL_SPEED_CHUNK, GIB, Budget, MemoryPlan, fit

PLANNED_FOR_A_CPU = "This was planned for a CPU. To plan for a card, use --dry-run --card NAME, like rtx4070."


class Fitted(NamedTuple):
    needs: Footprint  # its `experts` is 1 if two experts take turns
    memory: MemoryPlan


def fit_job(needs: Footprint, machine: Machine, budget: Budget) -> Fitted | None:
    """The fastest way to run within the budget, or None."""
    fits = (_fit_experts(alternative, machine, budget) for alternative in needs.alternatives())
    return min(filter(None, fits), key=_slowness, default=None)


def _slowness(fitted: Fitted) -> tuple[int, ...]:
    """A sort key for the choices of a driving cache, with what costs the most time first."""
    chunk_shortfall = max(FULL_SPEED_CHUNK // 2 - fitted.memory.chunk, 0)
    return fitted.needs.driving_cache.recomputed, chunk_shortfall, fitted.memory.mapped


def _fit_experts(needs: Footprint, machine: Machine, budget: Budget) -> Fitted | None:
    """The fastest way to run with exactly these needs, or None.

    Two experts both stay loaded if `_worth_keeping_both`. Otherwise only one is loaded at a time.
    """
    held_ram = needs.footage_bytes + needs.host_bytes
    held_vram = held_ram if budget.unified else 0
    remaining = replace(budget, vram=budget.vram - held_vram, ram=budget.ram - held_ram)
    options = [needs] if needs.experts == 1 else [needs, replace(needs, experts=1)]
    for loaded in options:
        memory = fit(loaded, remaining, may_stream=machine.offload != "off")
        if memory and (loaded.experts == 1 or _worth_keeping_both(loaded, memory, machine)):
            memory = replace(memory, vram=memory.vram + held_vram, ram=memory.ram + held_ram)
            if machine.offload == "mmgp":  # it loads a block's weights only inside its forward call
                memory = replace(memory, keeps_text_keys=False)
            return Fitted(loaded, memory)
    return None


def _worth_keeping_both(needs: Footprint, memory: MemoryPlan, machine: Machine) -> bool:
    """Whether two experts read less from disk side by side than in turns.

    In turns, both are read whole for every clip. Side by side, only the blocks left on disk are read, but at each step.
    """
    if machine.offload == "mmgp" or (machine.budget.unified and memory.mapped):
        return False
    reads_a_step = memory.mapped / needs.experts * (1 if memory.together else needs.passes)
    reads_in_turns = needs.blocks / 2  # half, as the system may cache some of them
    return reads_a_step * needs.steps <= reads_in_turns


def does_not_fit(job: ResolvedJob, model: Model, needs: Footprint, machine: Machine) -> str:
    """The message that refuses a job, with the nearest size and length that would fit."""
    budget = machine.budget
    length_option = "window" if job.frames > job.window else "frames"
    length = min(job.frames, job.window)

    def fits(frames: int, size: str) -> bool:
        smaller_job = job.model_copy(update={length_option: frames, "size": size})
        return fit_job(resized(needs, smaller_job), machine, budget) is not None

    nearest = []
    for percent in range(98, 0, -2):
        size = _scaled_size(job, percent, model.definition.size_multiple)
        if fits(length, size):
            nearest.append(f"--size {size}")
            break
    counts = model.definition.frame_counts
    too_short = job.overlap if length_option == "window" else counts.fewest - 1
    for frames in range(length, too_short, -counts.step):
        if fits(frames, job.size):
            nearest.append(f"--{length_option} {frames}")
            break

    memory = f"{budget.vram / GIB:.1f} GiB"
    if not budget.unified:
        memory += f" of VRAM and {budget.ram / GIB:.1f} GiB of RAM"
    sentences = [f"{model.id} at {job.size} and {length} frames does not fit in {memory}."]
    if nearest:
        sentences.append(f"The nearest that fits is {' or '.join(nearest)}.")
    else:
        sentences.append("No size would: choose a smaller model.")
    if machine.offload == "off":
        sentences.append("Or allow streaming with --offload auto.")
    if machine.device == "cpu":
        sentences.append(PLANNED_FOR_A_CPU)
    return " ".join(sentences)


def _scaled_size(job: ResolvedJob, percent: int, multiple: int) -> str:
    """The job's size at that percentage, with each side rounded down to a multiple."""
    width, height = (max(side * percent // 100 // multiple, 1) * multiple for side in (job.width, job.height))
    return f"{width}x{height}"
