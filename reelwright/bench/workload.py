"""What the benchmark times: one block of a model at one size, planned as a job would be."""

from contextlib import suppress
from dataclasses import dataclass, replace

from pydantic import TypeAdapter

from models.family import Config, Spec
from models.registry import FAMILIES
from reelwright.catalogue.model import DEMO, Model
from reelwright.job.options import Job, ResolvedJob
from reelwright.job.settings import Settings
from reelwright.plan.backends import Backends
from reelwright.plan.machine import Machine
from reelwright.plan.planner import Plan, make_plan
from reelwright.runner import checked
from shared.attention.sparse.sparsity import Grid
from shared.errors import UserError
from shared.measurements import read_measurements
from shared.memory.plan import GIB

REAL_MODEL = "wan2.1-t2v-14b"
REAL_SIZE = "832x480"
REAL_FRAMES = 81, 49, 17  # the first that fits the card is taken
AMPLE_RAM = 1024 * GIB


@dataclass(frozen=True)
class BenchSize:
    """The model and the size that are timed, as a job that is planned but never run."""

    job: ResolvedJob
    model: Model
    machine: Machine

    def job_with(self, **options: str) -> ResolvedJob:
        return self.job.model_copy(update=options)

    def plan(self, **options: str) -> Plan:
        return make_plan(self.job_with(**options), self.model, self.machine, read_measurements())


@dataclass(frozen=True)
class Request:
    """One measurement, as it is sent to a child process."""

    whole_block: bool  # True times a transformer block, and False attention alone
    backends: Backends
    family: str
    conditioning: str
    config: Config  # arrives in the child as a plain dict, which `spec` validates
    grid: Grid
    chunk: int
    memory: int  # the most bytes that tensors may take

    def spec(self) -> Spec:
        """The model whose shapes are timed."""
        family = FAMILIES[self.family]
        return family.spec(TypeAdapter(family.config_type).validate_python(self.config), self.conditioning)


@dataclass(frozen=True)
class Measurement:
    """A child process's answer to a `Request`."""

    milliseconds: float  # the median of the runs
    runs: int
    error: float  # relative L2
    limit: float  # a larger error means that the result is wrong
    backend: str


def workload_for(machine: Machine) -> BenchSize:
    """Wan 14B's shapes on a card, and the demo's small ones elsewhere."""
    # One block is on the device and none in RAM, so the RAM and the offloading settings must not limit the plan.
    budget = replace(machine.budget, ram=AMPLE_RAM, pinnable=None)
    machine = replace(machine, budget=budget, offload="auto", graphs="off")

    def workload(job: Job) -> BenchSize:
        resolved, model, _ = checked(job, Settings(), machine.device)
        return BenchSize(resolved, model, machine)

    if not machine.device.startswith("cuda"):
        return workload(Job(model=DEMO, prompt="a"))
    for frames in REAL_FRAMES:
        candidate = workload(Job(model=REAL_MODEL, prompt="a", size=REAL_SIZE, frames=frames))
        with suppress(UserError):
            candidate.plan(quality="exact")
            return candidate
    raise UserError(
        f"A block of Wan 14B does not fit in the {budget.vram / GIB:.1f} GiB that {machine.name} can give. "
        "Close other programs that use the card, raise --vram, or use --device cpu."
    )


def request_for(model: Model, plan: Plan, whole_block: bool) -> Request:
    """The request to time a block, or attention alone, as this plan would run it."""
    budget = plan.machine.budget
    return Request(
        whole_block=whole_block,
        backends=replace(plan.backends, notices=()),
        family=model.definition.family,
        conditioning=model.definition.conditioning,
        config=model.spec.config,
        grid=plan.needs.grid,
        chunk=plan.memory.chunk,
        memory=budget.vram - budget.context,
    )
