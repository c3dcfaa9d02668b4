"""What works on this machine and how fast, for the `doctor` command and the Settings page. Imports no torch."""

from dataclasses import dataclass

from reelwright.plan.machine import Machine
from reelwright.plan.trials import read_trials
from reelwright.versions import versions
from shared.attention.auto import fastest
from shared.attention.modes import modes
from shared.kernels.target import AttentionShape, MatmulShape
from shared.measurements import Timing, forget
from shared.monitor import Monitor
from shared.toolchain import missing_for_triton
from shared.trial.run import measure
from shared.trial.verdicts import ATTENTION_SHAPES, KERNELS, LINEAR_SPEED, NOT_INSTALLED, Trials

HEADINGS = "Name", "Status", "Error", "Time", "Runs", "With a mask", "Note"


@dataclass(frozen=True)
class DiagnosisRow:
    name: str
    status: str  # usable, broken, not installed, unavailable or not measured
    reason: str | None = None
    remedy: str | None = None
    error: float | None = None
    milliseconds: float | None = None
    backend: str | None = None
    masked: str | None = None  # the backend that serves a masked call
    shape: dict[str, int] | None = None  # the fastest launch shape

    def cells(self) -> list[str]:
        """One for each of HEADINGS."""
        error = "" if self.error is None else f"{self.error:.2g}"
        time = "" if self.milliseconds is None else f"{self.milliseconds:.1f} ms"
        reason = None if self.reason == NOT_INSTALLED else self.reason
        note = " ".join(f"{text[0].upper()}{text[1:].rstrip('.')}." for text in (reason, self.remedy) if text)
        runs = self.backend or ", ".join(f"{size} {name}" for name, size in (self.shape or {}).items())
        return [self.name, self.status, error, time, runs, self.masked or "", note]


@dataclass(frozen=True)
class Diagnosis:
    device: str
    card: str
    auto: str
    auto_exact: str  # under quality "exact"
    attention: list[DiagnosisRow]
    kernels: list[DiagnosisRow]
    speeds: list[DiagnosisRow]  # of a linear in each precision, and of `int8` attention in its fastest shape
    versions: dict[str, str]
    missing: str | None  # what Triton needs and the system lacks

    def summary(self) -> str:
        chosen = f'{self.card} ({self.device}): "auto" is "{self.auto}", and "{self.auto_exact}" at quality "exact".'
        return f"{chosen} {self.missing}." if self.missing else chosen

    def software(self) -> str:
        return ", ".join(f"{name} {version}" for name, version in self.versions.items())

    def table(self) -> list[list[str]]:
        return [row.cells() for row in (*self.attention, *self.kernels, *self.speeds)]


def read_report(machine: Machine) -> Diagnosis:
    """From the saved trials, at once."""
    trials = read_trials(machine)
    attention, kernels = ([_row(trials, subject) for subject in subjects] for subjects in (modes(), KERNELS))
    usable = [row.name for row in (*attention, *kernels) if row.status == "usable"]
    kernels += [row for name in trials.with_follow_ups(usable) if (row := _row(trials, name)).status != "usable"]
    auto, auto_exact = fastest(trials, False), fastest(trials, True)
    missing = missing_for_triton() if machine.capability else None
    return Diagnosis(
        machine.device, machine.name, auto, auto_exact, attention, kernels, _speeds(trials), versions(), missing
    )


def run_trials(machine: Machine, monitor: Monitor, again: bool = False) -> Diagnosis:
    """Tries whatever is not measured or failed last time; with `again`, everything that is installed.

    That includes the guard's checks, which need a checkpoint and so wait for its next job.
    """
    if again:
        forget("errors")
    before, statuses = read_report(machine), ["not measured", "broken", *["usable"] * again]
    subjects = [row.name for row in (*before.attention, *before.kernels) if row.status in statuses]
    measure(read_trials(machine), subjects, monitor)
    return read_report(machine)


def _speeds(trials: Trials) -> list[DiagnosisRow]:
    def row(name: str, timing: Timing, fields: tuple[str, ...]) -> DiagnosisRow:
        shape = dict(zip(fields, timing.shape, strict=True)) if timing.shape else None
        return DiagnosisRow(name, "usable", milliseconds=timing.milliseconds, shape=shape)

    linears, attention = trials.timings(LINEAR_SPEED), trials.timings(ATTENTION_SHAPES)
    return [
        *(row(f"a linear in {name}", timing, MatmulShape._fields) for name, timing in linears.items()),
        *(row(f"{name} attention, tuned", timing, AttentionShape._fields) for name, timing in attention.items()),
    ]


def _row(trials: Trials, subject: str) -> DiagnosisRow:
    verdict = trials.verdict(subject)
    if verdict is None:
        return DiagnosisRow(subject, "not measured")
    if not verdict.fault:
        return DiagnosisRow(
            subject, "usable", None, None, verdict.error, verdict.milliseconds, verdict.backend, verdict.masked
        )
    if verdict.fault != NOT_INSTALLED and trials.obstacle(subject):
        return DiagnosisRow(subject, "unavailable", verdict.fault)
    status = "not installed" if verdict.fault == NOT_INSTALLED else "broken"
    return DiagnosisRow(subject, status, verdict.fault, modes()[subject].remedy if subject in modes() else None)
