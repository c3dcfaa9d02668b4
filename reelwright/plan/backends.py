"""What `auto` means on this machine: the attention mode, the number types and the kernels."""

from collections.abc import Iterable
from dataclasses import dataclass

from reelwright.job.options import ResolvedJob
from reelwright.plan.machine import Machine
from reelwright.plan.parallel import layout_of
from reelwright.plan.precisions import by_preference, fastest_matmul_shape, fastest_precisions, fault_at_full_size
from shared.attention.auto import candidates, fastest, fastest_shape
from shared.attention.modes import SPARSE, cannot_run
from shared.errors import UserError
from shared.kernels.target import AttentionShape, MatmulShape
from shared.parallel.layout import RING_MODES
from shared.trial.verdicts import FUSED, MATMULS, RECORDED, TWINNED, Timing, Trials, Verdict

RETRY = 'Once that is mended, run "doctor" to try it again.'
TURBO_MODE = "sol"
SPARSE_FROM = 2**22  # pixels in a window, some 4,000 tokens: a smaller one gains no time and has no blocks to spare
FEW_STEPS = 9  # up to here there is no room for a warm-up, and no two steps are alike


@dataclass(frozen=True)
class Backends:
    attention: str  # a dense mode, which also serves the warm-up of a sparse one
    precision: str  # of the blocks' linears
    compute: str  # of their outputs, and of attention
    text: str
    vae: str
    fused: bool  # our Triton kernels, not their PyTorch twins
    notices: tuple[str, ...] = ()
    sparse: str | None = None
    attention_shape: AttentionShape | None = None  # launch shapes; None stands for the default
    matmul_shape: MatmulShape | None = None
    rival: str | None = None  # a precision as fast as `precision`: the guard keeps the more accurate of the two
    unrecordable: str | None = None  # why these kernels must stay out of CUDA graphs


@dataclass(frozen=True)
class _CommonTrials(Trials):
    """Those of several cards, of which the worst speaks for all."""

    each: tuple[Trials, ...] = ()

    def obstacle(self, subject: str) -> str | None:
        return next(filter(None, (trials.obstacle(subject) for trials in self.each)), None)

    def verdict(self, subject: str) -> Verdict | None:
        verdicts = [verdict for trials in self.each if (verdict := trials.verdict(subject))]
        worst = max(verdicts, key=lambda verdict: (bool(verdict.fault), verdict.milliseconds or 0), default=None)
        return worst if worst and (worst.fault or len(verdicts) == len(self.each)) else None

    def timings(self, subject: str) -> dict[str, Timing]:
        """The slowest card's times. A shape counts only if it won on every card."""
        first, *others = (trials.timings(subject) for trials in self.each)
        common = {}
        for name, timing in first.items():
            if all(name in other for other in others):
                each = [timing, *(other[name] for other in others)]
                shape = timing.shape if len({one.shape for one in each}) == 1 else None
                common[name] = Timing(max(one.milliseconds for one in each), shape)
        return common


def trials_of(machine: Machine) -> Trials:
    if machine.ranks:
        each = tuple(map(trials_of, machine.ranks))
        return _CommonTrials(machine.device, machine.name, machine.capability, machine.described, each)
    return Trials(machine.device, machine.name, machine.capability, machine.described)


def is_few_step(job: ResolvedJob) -> bool:
    return job.steps <= FEW_STEPS or job.sampler == "fastwan"


def subjects_for(job: ResolvedJob, machine: Machine) -> list[str]:
    """The trials that this job's choices depend on."""
    attention = candidates(trials_of(machine), exact=job.quality == "exact") if _picks_dense_mode(job) else []
    named = _sparse_mode(job) or job.attention
    if named not in ("auto", "sdpa") and not (named in TWINNED and machine.device == "cpu"):
        attention.append(named)
    return [*attention, FUSED, *(MATMULS[precision] for precision in _eight_bit_precisions(job, machine))]


def choose(job: ResolvedJob, machine: Machine) -> Backends:
    """Reads the saved trials and runs none: whatever has not been measured is assumed to work."""
    trials, native, fast = trials_of(machine), _native_type(machine), job.quality != "exact"
    verdicts = {subject: trials.verdict(subject) for subject in subjects_for(job, machine)}
    faults = {subject: verdict.fault for subject, verdict in verdicts.items() if verdict and verdict.fault}
    notices, layout = [], layout_of(job, machine)

    attention = fastest(trials, exact=not fast) if _picks_dense_mode(job) else job.attention
    if job.attention != "sdpa" and job.attention in faults:
        retry = "" if trials.obstacle(job.attention) else f" {RETRY}"
        raise UserError(cannot_run(job.attention, faults[job.attention]) + retry)
    if layout.ring and attention not in RING_MODES:
        slower = "int8" if fast and "int8" not in faults else "sdpa"
        notices.append(f'Attention "{attention}" gives way to "{slower}": a ring needs the log-sum-exp.')
        attention = slower
    sparse = _sparse_mode(job)
    if sparse and layout.splits_tokens:
        notices.append(f'Attention stays dense, without "{sparse}": that needs all tokens on one rank.')
        sparse = None
    if sparse and job.attention == "auto" and (sparse in faults or machine.device == "cpu"):
        notices.append(f'Attention stays dense, without "{sparse}": {faults.get(sparse, "it saves a CPU no time")}.')
        sparse = None
    if _picks_dense_mode(job) and "int8" in faults:
        notices.append(f'Attention "int8" gives way to "{attention}": {faults["int8"]}. {RETRY}')
    if FUSED in faults and trials.could_run(FUSED):
        notices.append(f"The fused kernels and 8-bit linears give way to plain PyTorch: {faults[FUSED]}. {RETRY}")

    precision, rival, precision_notices = _precision(job, machine, faults)
    notices += precision_notices
    if unmeasured := [subject for subject, verdict in verdicts.items() if verdict is None]:
        notices.append(f"The plan assumes that these work, but they are not measured yet: {', '.join(unmeasured)}.")

    compute = native if precision in MATMULS else precision
    # UMT5 overflows in fp16, and the official VAE runs in fp32.
    text = "bf16" if native == "bf16" and compute != "fp32" else "fp32"
    vae = native if fast and compute != "fp32" else "fp32"
    fused = FUSED not in faults
    in_use = attention, sparse, FUSED if fused else None, MATMULS.get(precision)
    return Backends(
        attention,
        precision,
        compute,
        text,
        vae,
        fused,
        tuple(notices),
        sparse,
        attention_shape=fastest_shape(trials) if attention == "int8" else None,
        matmul_shape=fastest_matmul_shape(trials, precision),
        rival=rival,
        unrecordable=_unrecordable(trials, filter(None, in_use)),
    )


def _precision(job: ResolvedJob, machine: Machine, faults: dict[str, str]) -> tuple[str, str | None, list[str]]:
    """The precision, another that is as fast, and notices."""
    trials, native = trials_of(machine), _native_type(machine)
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
        return job.precision, None, notices
    precision, *rivals = fastest_precisions(trials, usable, native)
    if usable and precision == native:
        notices.append(f'Precision "{native}" is faster than 8 bits on this card. To save memory, name "{usable[0]}".')
    return precision, next(iter(rivals), None), notices


def _unrecordable(trials: Trials, subjects: Iterable[str]) -> str | None:
    for subject in subjects:
        if fault := trials.fault(subject + RECORDED):
            return f'the trial of "{subject}{RECORDED}" failed: {fault}'
    return None


def _picks_dense_mode(job: ResolvedJob) -> bool:
    return job.attention in ("auto", *SPARSE)


def _sparse_mode(job: ResolvedJob) -> str | None:
    if job.attention == "auto" and job.quality == "turbo" and not is_few_step(job):
        return TURBO_MODE if job.width * job.height * min(job.frames, job.window) >= SPARSE_FROM else None
    return job.attention if job.attention in SPARSE else None


def _eight_bit_precisions(job: ResolvedJob, machine: Machine) -> list[str]:
    """Those that the job would run on kernels, best first. The CPU has twins instead."""
    if machine.device == "cpu":
        return []
    if job.precision == "auto" and job.quality != "exact" and machine.offload != "mmgp":
        return by_preference(machine.capability)
    return [job.precision] if job.precision in MATMULS else []


def _native_type(machine: Machine) -> str:
    if machine.device == "cpu":
        return "fp32"
    return "fp16" if machine.capability and not machine.at_least(8, 0) else "bf16"
