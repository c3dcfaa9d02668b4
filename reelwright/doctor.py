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
    """One attention mode, kernel or timing. The fields are the keys of `doctor --json`."""

    name: str
    status: str  # usable, broken, not installed, unavailable or not measured
    reason: str | None = None
    remedy: str | None = None
    error: float | None = None
    milliseconds: float | None = None
    backend: str | None = None
    masked: str | None = None  # the backend that serves a masked call
    shape: dict[str, int] | None = None  # the fastest launch configuration

    def cells(self) -> list[str]:
        """The row as text, with one cell for each of HEADINGS."""
        error = "" if self.error is None else f"{self.error:.2g}"
        time = "" if self.milliseconds is None else f"{self.milliseconds:.1f} ms"
        reason = None if self.reason == NOT_INSTALLED else self.reason
        note = " ".join(_sentence(text) for text in (reason, self.remedy) if text)
        shape = ", ".join(f"{size} {name}" for name, size in (self.shape or {}).items())
        runs = self.backend or shape
        return [self.name, self.status, error, time, runs, self.masked or "", note]


@dataclass(frozen=True)
class Diagnosis:
    """What works on one device. The fields are the keys of `doctor --json`."""

    device: str
    card: str
    auto: str  # the attention mode that `auto` takes
    auto_exact: str  # the same at quality "exact"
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
    """The diagnosis from the saved trials. It runs none, so it is quick."""
    trials = read_trials(machine)
    attention = [_row(trials, mode) for mode in modes()]
    kernels = [_row(trials, kernel) for kernel in KERNELS]

    # A follow-up, such as a trial in a CUDA graph, gets a row only if it failed or has not run.
    usable = [row.name for row in (*attention, *kernels) if row.status == "usable"]
    follow_ups = [_row(trials, subject) for subject in trials.with_follow_ups(usable)]
    kernels += [row for row in follow_ups if row.status != "usable"]

    return Diagnosis(
        device=machine.device,
        card=machine.name,
        auto=fastest(trials, exact=False),
        auto_exact=fastest(trials, exact=True),
        attention=attention,
        kernels=kernels,
        speeds=_speeds(trials),
        versions=versions(),
        missing=missing_for_triton() if machine.capability else None,
    )


def run_trials(machine: Machine, monitor: Monitor, again: bool = False) -> Diagnosis:
    """Runs the trials that are missing or failed last time. With `again`, it also repeats those that passed.

    `again` also clears the accuracy checks' results. Those need a checkpoint, so they run again in its next job.
    """
    statuses_to_try = ["not measured", "broken"]
    if again:
        statuses_to_try.append("usable")
        forget("errors")
    before = read_report(machine)
    subjects = [row.name for row in (*before.attention, *before.kernels) if row.status in statuses_to_try]
    measure(read_trials(machine), subjects, monitor)
    return read_report(machine)


def _speeds(trials: Trials) -> list[DiagnosisRow]:
    """The rows for the trials that compare precisions and launch shapes."""

    def row(name: str, timing: Timing, shape_fields: tuple[str, ...]) -> DiagnosisRow:
        shape = dict(zip(shape_fields, timing.shape, strict=True)) if timing.shape else None
        return DiagnosisRow(name, "usable", milliseconds=timing.milliseconds, shape=shape)

    rows = []
    for precision, timing in trials.timings(LINEAR_SPEED).items():
        rows.append(row(f"a linear in {precision}", timing, MatmulShape._fields))
    for mode, timing in trials.timings(ATTENTION_SHAPES).items():
        rows.append(row(f"{mode} attention, tuned", timing, AttentionShape._fields))
    return rows


def _row(trials: Trials, subject: str) -> DiagnosisRow:
    """The row for one subject of the trials."""
    verdict = trials.verdict(subject)
    if verdict is None:
        return DiagnosisRow(subject, "not measured")
    if not verdict.fault:
        return DiagnosisRow(
            subject,
            "usable",
            error=verdict.error,
            milliseconds=verdict.milliseconds,
            backend=verdict.backend,
            masked=verdict.masked,
        )
    if verdict.fault != NOT_INSTALLED and trials.obstacle(subject):
        return DiagnosisRow(subject, "unavailable", reason=verdict.fault)
    status = "not installed" if verdict.fault == NOT_INSTALLED else "broken"
    remedy = modes()[subject].remedy if subject in modes() else None
    return DiagnosisRow(subject, status, reason=verdict.fault, remedy=remedy)


def _sentence(text: str) -> str:
    """The text with a capital letter and one full stop."""
    return f"{text[0].upper()}{text[1:].rstrip('.')}."
