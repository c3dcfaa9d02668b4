"""What `auto` means on this machine: the attention mode, the number types and the kernels."""

from dataclasses import dataclass
from importlib.util import find_spec

from reelwright.job import ResolvedJob
from reelwright.machine import Machine
from shared.errors import UserError


@dataclass(frozen=True)
class Choices:
    attention: str
    precision: str  # of the blocks' linears
    compute: str  # of their outputs, and of attention
    text: str
    vae: str
    fused: bool  # our Triton kernels, not their PyTorch twins
    notices: tuple[str, ...] = ()


def choose(job: ResolvedJob, machine: Machine) -> Choices:
    fused, fast = machine.at_least(8, 0) and find_spec("triton") is not None, job.quality != "exact"
    native = _native_type(machine)
    attention = job.attention if job.attention != "auto" else "int8" if fused and fast else "sdpa"
    if attention == "int8" and not fused and machine.device != "cpu":
        raise UserError(
            f'attention "int8" needs Triton and an NVIDIA card from Ampere on, not {machine.name}. Use "sdpa".'
        )
    precision = job.precision
    if precision == "auto":
        precision = "fp8" if fused and fast and machine.at_least(8, 9) and machine.offload != "mmgp" else native
    needed = {"fp8": (8, 9), "int8": (8, 0)}.get(precision)
    if needed and machine.device != "cpu" and not (fused and machine.at_least(*needed)):
        series = "RTX 40" if precision == "fp8" else "RTX 30"
        raise UserError(f'precision "{precision}" needs Triton and an NVIDIA card from {series} on. Use "{native}".')
    compute = native if needed else precision
    # UMT5 overflows in fp16, and the official VAE runs in fp32.
    text = "bf16" if native == "bf16" and compute != "fp32" else "fp32"
    vae = native if fast and compute != "fp32" else "fp32"
    return Choices(attention, precision, compute, text, vae, fused)


def _native_type(machine: Machine) -> str:
    if machine.device == "cpu":
        return "fp32"
    return "fp16" if machine.capability and not machine.at_least(8, 0) else "bf16"
