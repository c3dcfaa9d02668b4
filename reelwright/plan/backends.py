"""What `auto` means on this machine: the attention mode, the number types and the kernels."""

from dataclasses import dataclass
from typing import NamedTuple

from reelwright.job.options import ResolvedJob
from reelwright.plan.machine import Machine
from reelwright.plan.parallel import layout_of
from reelwright.plan.precisions import by_preference, fastest_matmul_shape, fastest_precisions, fault_at_full_size
from reelwright.plan.trials import trials_of
from shared.attention.auto import candidates, fastest, fastest_shape
from shared.attention.modes import SPARSE, cannot_run
from shared.errors import UserError
from shared.kernels.target import AttentionShape, MatmulShape
from shared.measurements import Measurements
from shared.parallel.layout import RING_MODES
from shared.trial.verdicts import FUSED, MATMULS, RECORDED, TWINNED, Trials

RETRY = 'Once that is mended, run "doctor" to try it again.'
TURBO_MODE = "sol"  # the sparse attention of quality "turbo"
# The fewest pixels in a window (about 4,000 tokens) for which quality "turbo" adds sparse attention.
# A smaller window gains no time, and has too few attention blocks to drop any.
SPARSE_FROM = 2**22
# Up to this many steps, quality "turbo" adds neither sparse attention nor a step cache.
# There is no room for dense warm-up steps, and neighbouring steps differ too much to skip one.
FEW_STEPS = 9

Faults = dict[str, str]  # why a kernel cannot be used, by the name of its trial (its "subject")


@dataclass(frozen=True)
class Backends:
    """The kernels and number types that a job runs with."""

    attention: str  # the dense mode; with a sparse mode, it runs the steps and layers that stay dense
    precision: str  # the dtype of the linear layers in the transformer blocks
    compute: str  # the dtype of those layers' outputs, and of attention
    text: str  # the text encoder's type
    vae: str  # the VAE's type
    fused: bool  # use the Triton kernels instead of plain PyTorch
    notices: tuple[str, ...] = ()
    sparse: str | None = None  # the sparse attention mode
    attention_shape: AttentionShape | None = None  # tile sizes, warps and stages; None is the default
    matmul_shape: MatmulShape | None = None
    rival: str | None = None  # a precision as fast as `precision`: the accuracy check keeps the better of the two
    unrecordable: str | None = None  # why these kernels cannot be captured in a CUDA graph, if so


class _AttentionChoice(NamedTuple):
    dense: str
    sparse: str | None
    notices: list[str]


class _PrecisionChoice(NamedTuple):
    precision: str
    rival: str | None
    notices: list[str]


def is_few_step(job: ResolvedJob) -> bool:
    return job.steps <= FEW_STEPS or job.sampler == "fastwan"


def subjects_for(job: ResolvedJob, machine: Machine, measurements: Measurements) -> list[str]:
    """The names of the trials (kernel checks) whose results decide this job's backends."""
    subjects = []
    if _picks_dense_mode(job):
        subjects += candidates(trials_of(machine, measurements), exact=job.quality == "exact")
    named = sparse_mode(job) or job.attention
    runs_on_a_twin = named in TWINNED and machine.device == "cpu"
    if named not in ("auto", "sdpa") and not runs_on_a_twin:
        subjects.append(named)
    subjects.append(FUSED)
    subjects += [MATMULS[precision] for precision in _eight_bit_precisions(job, machine)]
    return subjects


def choose(job: ResolvedJob, machine: Machine, measurements: Measurements) -> Backends:
    """The job's backends. This runs no trial: whatever has not been measured is assumed to work."""
    trials = trials_of(machine, measurements)
    verdicts = {subject: trials.verdict(subject) for subject in subjects_for(job, machine, measurements)}
    faults = {subject: verdict.fault for subject, verdict in verdicts.items() if verdict and verdict.fault}
    unmeasured = [subject for subject, verdict in verdicts.items() if verdict is None]

    attention, sparse, notices = _choose_attention(job, machine, trials, faults)
    fused = FUSED not in faults
    if not fused and trials.could_run(FUSED):
        notices.append(f"The fused kernels and 8-bit linears give way to plain PyTorch: {faults[FUSED]}. {RETRY}")
    precision, rival, precision_notices = _choose_precision(job, machine, trials, faults)
    notices += precision_notices
    if unmeasured:
        notices.append(f"The plan assumes that these work, but they are not measured yet: {', '.join(unmeasured)}.")

    native = _native_type(machine)
    compute = native if precision in MATMULS else precision
    subjects_in_use = [attention, sparse, FUSED if fused else None, MATMULS.get(precision)]
    graph_fault = _fault_in_a_graph(trials, [subject for subject in subjects_in_use if subject])
    return Backends(
        attention=attention,
        precision=precision,
        compute=compute,
        text="bf16" if native == "bf16" and compute != "fp32" else "fp32",  # the encoder overflows in fp16
        vae=native if job.quality != "exact" and compute != "fp32" else "fp32",  # the official VAE runs in fp32
        fused=fused,
        notices=tuple(notices),
        sparse=sparse,
        attention_shape=fastest_shape(trials) if attention == "int8" else None,
        matmul_shape=fastest_matmul_shape(trials, precision),
        rival=rival,
        unrecordable="they cannot record a driving video's stream" if job.driving_video else graph_fault,
    )


def _choose_attention(job: ResolvedJob, machine: Machine, trials: Trials, faults: Faults) -> _AttentionChoice:
    """The dense and the sparse mode. A mode that the job names and that cannot run is an error, not a fallback."""
    layout = layout_of(job, machine)
    exact = job.quality == "exact"
    notices = []

    if job.attention != "sdpa" and job.attention in faults:
        retry = "" if trials.obstacle(job.attention) else f" {RETRY}"
        raise UserError(cannot_run(job.attention, faults[job.attention]) + retry)
    dense = fastest(trials, exact) if _picks_dense_mode(job) else job.attention
    if (layout.ring or job.driving_video) and dense not in RING_MODES:
        fallback = "sdpa" if exact or "int8" in faults else "int8"
        cause = "a ring" if layout.ring else "a driving video"
        notices.append(f'Attention "{dense}" gives way to "{fallback}": {cause} needs the log-sum-exp.')
        dense = fallback

    sparse = sparse_mode(job)
    if sparse and layout.splits_tokens:
        notices.append(f'Attention stays dense, without "{sparse}": that needs all tokens on one rank.')
        sparse = None
    if sparse and job.attention == "auto" and (sparse in faults or machine.device == "cpu"):
        reason = faults.get(sparse, "it saves a CPU no time")
        notices.append(f'Attention stays dense, without "{sparse}": {reason}.')
        sparse = None

    if _picks_dense_mode(job) and "int8" in faults:
        notices.append(f'Attention "int8" gives way to "{dense}": {faults["int8"]}. {RETRY}')
    return _AttentionChoice(dense, sparse, notices)


def _choose_precision(job: ResolvedJob, machine: Machine, trials: Trials, faults: Faults) -> _PrecisionChoice:
    """The precision of the linears, and another that is as fast if there is one."""
    native = _native_type(machine)
    usable: list[str] = []
    notices = []
    for wanted in _eight_bit_precisions(job, machine):
        fault = faults.get(MATMULS[wanted]) or faults.get(FUSED) or fault_at_full_size(trials, wanted)
        if not fault:
            usable.append(wanted)
        elif wanted == job.precision:
            raise UserError(f'precision "{wanted}" cannot run: {fault}. Use "auto" or "{native}".')
        elif not usable and FUSED not in faults and trials.could_run(MATMULS[wanted]):
            notices.append(f'Precision "{wanted}" is left out: {fault}. {RETRY}')
    if job.precision != "auto":
        return _PrecisionChoice(job.precision, None, notices)

    precision, *rivals = fastest_precisions(trials, usable, native)
    if usable and precision == native:
        notices.append(f'Precision "{native}" is faster than 8 bits on this card. To save memory, name "{usable[0]}".')
    return _PrecisionChoice(precision, rivals[0] if rivals else None, notices)


def _fault_in_a_graph(trials: Trials, subjects: list[str]) -> str | None:
    """Why one of these subjects cannot be recorded in a CUDA graph."""
    for subject in subjects:
        if fault := trials.fault(subject + RECORDED):
            return f'the trial of "{subject}{RECORDED}" failed: {fault}'
    return None


def _picks_dense_mode(job: ResolvedJob) -> bool:
    """Whether the planner chooses the dense mode: under `auto`, or for the dense steps of a sparse mode."""
    return job.attention in ("auto", *SPARSE)


def sparse_mode(job: ResolvedJob) -> str | None:
    """The sparse mode that the job names, or that quality "turbo" adds."""
    if job.attention in SPARSE:
        return job.attention
    if job.attention == "auto" and job.quality == "turbo" and not is_few_step(job) and not job.driving_video:
        pixels_in_a_window = job.width * job.height * min(job.frames, job.window)
        if pixels_in_a_window >= SPARSE_FROM:
            return TURBO_MODE
    return None


def _eight_bit_precisions(job: ResolvedJob, machine: Machine) -> list[str]:
    """The 8-bit precisions whose GPU kernels the job might use, best first. Empty on a CPU, which emulates them."""
    if machine.device == "cpu":
        return []
    if job.precision == "auto" and job.quality != "exact" and machine.offload != "mmgp":
        return by_preference(machine.capability)
    return [job.precision] if job.precision in MATMULS else []


def _native_type(machine: Machine) -> str:
    """The floating-point type that the device computes in. NVIDIA cards before Ampere have no bf16."""
    if machine.device == "cpu":
        return "fp32"
    return "fp16" if machine.capability and not machine.at_least(8, 0) else "bf16"
