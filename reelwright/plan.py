"""How a job will run: a function of the job, the model's shapes and the machine, made before any weight loads."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import timedelta
from importlib.util import find_spec
from math import ceil

from models.wan.footprint import Footprint
from models.wan.vae.config import VaeConfig
from reelwright import timings
from reelwright.catalogue import Model
from reelwright.choices import Choices, choose
from reelwright.job import ResolvedJob
from reelwright.machine import Machine
from shared.errors import UserError
from shared.memory.plan import GIB, Budget, MemoryPlan, fit

BYTES = {"fp32": 4, "bf16": 2, "fp16": 2, "fp8": 1, "int8": 1}
# Below this many operations, a fast card computes a block in less time than Python takes to launch it.
LAUNCH_BOUND_OPERATIONS = 10**12
PASSES_THAT_REPAY_RECORDING = 8
SHRINK = 0.85


@dataclass(frozen=True)
class Plan:
    machine: Machine
    choices: Choices
    needs: Footprint
    memory: MemoryPlan

    @property
    def attention(self) -> str:
        return self.choices.attention

    @property
    def notices(self) -> tuple[str, ...]:
        unavailable = self.machine.graphs == "on" and not self.needs.graphs
        return self.choices.notices + (("Graphs are off: they need CUDA, and our own offloading.",) * unavailable)

    def smaller(self) -> "Plan | None":
        """The plan to go on with after running out of memory."""
        needs = replace(self.needs, graphs=False)
        memory = _fit(needs, self.machine, replace(self.machine.budget, vram=int(self.memory.vram * SHRINK)))
        return replace(self, needs=needs, memory=memory) if memory else None

    def seconds(self) -> float | None:
        """For denoising and decoding, once this card has done work like it."""
        total = 0.0
        for kind, operations, repeats in self._work().values():
            if (each := timings.estimate(kind, operations)) is None:
                return None
            total += each * repeats
        return total

    def record_times(self, seconds: Mapping[str, float]) -> None:
        for stage, (kind, operations, repeats) in self._work().items():
            timings.record(kind, operations, seconds[stage] / repeats)

    def _work(self) -> dict[str, tuple[str, int, int]]:
        """By stage: its kind, its size, and how often it is done."""
        needs, card, choices = self.needs, self.machine.name, self.choices
        one_pass = f"{card}, {choices.attention}, {choices.precision}{', from disk' if self.memory.mapped else ''}"
        return {
            "denoise": (one_pass, needs.blocks * needs.block_operations, needs.steps * needs.passes),
            "decode": (f"{card}, decode, {choices.vae}", needs.decode_operations, 1),
        }

    def describe(self) -> str:
        machine, memory, budget = self.machine, self.memory, self.machine.budget
        blocks = f"{memory.resident} resident, {memory.pinned} streamed from RAM, {memory.mapped} from disk"
        seconds, used = self.seconds(), f"{memory.vram / GIB:.1f} of {budget.vram / GIB:.1f} GiB"
        if not budget.unified:
            used += f" VRAM, {memory.ram / GIB:.1f} of {budget.ram / GIB:.1f} GiB RAM"
        if machine.offload == "mmgp":
            blocks, used = f"moved by mmgp, profile {machine.profile}", "up to mmgp"
        return (
            f"{machine.name}: attention {self.attention}, precision {self.choices.precision}, "
            f"graphs {'on' if self.needs.graphs else 'off'}\n"
            f"Blocks: {blocks}{'; both guidance passes share each load' if memory.together else ''}\n"
            f"Chunks of {memory.chunk:,} of {self.needs.tokens:,} tokens; "
            f"decoding {'whole frames' if memory.strips == 1 else f'in {memory.strips} strips'}\n"
            f"Memory: {used}\n"
            f"Time: {'not measured yet' if seconds is None else f'about {timedelta(seconds=ceil(seconds))}'}"
        )


def make_plan(job: ResolvedJob, model: Model, machine: Machine) -> Plan:
    choices = choose(job, machine)
    if machine.offload == "mmgp":
        _require_mmgp(machine, choices)
    vae = VaeConfig.find(model.locations.vae, model.config.out_channels)
    needs = Footprint(
        model.config,
        vae,
        vae.latent_shape(job.frames, job.height, job.width),
        passes=1 if job.guidance == 1 else 2,
        steps=job.steps,
        linear_bytes=BYTES[choices.precision],
        compute_bytes=BYTES[choices.compute],
        text_bytes=BYTES[choices.text],
        vae_bytes=BYTES[choices.vae],
        attention=choices.attention,
        fused=choices.fused,
        fp8=machine.at_least(8, 9),
    )
    memory = _fit(needs, machine, machine.budget)
    if _wants_graphs(needs, machine):
        recorded = replace(needs, graphs=True)
        with_graphs = _fit(recorded, machine, machine.budget)
        # Recordings take memory, and `auto` gives up no resident block for them.
        if machine.graphs == "on" or (memory and with_graphs and with_graphs.resident == memory.resident):
            needs, memory = recorded, with_graphs
    if not memory:
        raise UserError(_refusal(job, model, needs, machine))
    return Plan(machine, choices, needs, memory)


def _fit(needs: Footprint, machine: Machine, budget: Budget) -> MemoryPlan | None:
    return fit(needs, budget, may_stream=machine.offload != "off")


def _wants_graphs(needs: Footprint, machine: Machine) -> bool:
    if not machine.device.startswith("cuda") or machine.offload == "mmgp" or machine.graphs == "off":
        return False
    repays = needs.steps * needs.passes >= PASSES_THAT_REPAY_RECORDING and machine.capability is not None
    return machine.graphs == "on" or (repays and needs.block_operations < LAUNCH_BOUND_OPERATIONS)


def _require_mmgp(machine: Machine, choices: Choices) -> None:
    if find_spec("mmgp") is None:
        raise UserError('offload "mmgp" needs that package. Run "pip install mmgp", or use --offload auto.')
    if not machine.device.startswith("cuda") or BYTES[choices.precision] != 2:
        raise UserError('offload "mmgp" needs a CUDA card and 16-bit precision. Use --offload auto.')


def _refusal(job: ResolvedJob, model: Model, needs: Footprint, machine: Machine) -> str:
    budget, multiple = machine.budget, model.definition.size_multiple

    def fits(frames: int, width: int, height: int) -> bool:
        shorter = replace(needs, latent=needs.vae.latent_shape(frames, height, width))
        return _fit(shorter, machine, budget) is not None

    def scaled(percent: int) -> tuple[int, int]:
        width, height = (max(side * percent // 100 // multiple, 1) * multiple for side in (job.width, job.height))
        return width, height

    size = next((scaled(percent) for percent in range(98, 0, -2) if fits(job.frames, *scaled(percent))), None)
    lengths = range(job.frames, 0, -needs.vae.time_stride)
    frames = next((frames for frames in lengths if fits(frames, job.width, job.height)), None)
    nearest = [f"--size {size[0]}x{size[1]}"] if size else []
    nearest += [f"--frames {frames}"] if frames else []
    way_out = (
        f"The nearest that fits is {' or '.join(nearest)}." if nearest else "No size would: choose a smaller model."
    )
    memory = f"{budget.vram / GIB:.1f} GiB" + (
        "" if budget.unified else f" of VRAM and {budget.ram / GIB:.1f} GiB of RAM"
    )
    hint = " Or allow streaming with --offload auto." if machine.offload == "off" else ""
    return f"{model.id} at {job.size} and {job.frames} frames does not fit in {memory}. {way_out}{hint}"
