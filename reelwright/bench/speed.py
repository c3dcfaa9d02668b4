"""Times a block on each path, and attention alone in each mode, and judges their errors.

A path is an attention mode together with a precision of the linears. All work on the device happens in child
processes, so a package that crashes or hangs costs only its own row.
"""

import time
from contextlib import closing
from dataclasses import dataclass, replace
from math import isfinite
from typing import Literal

from pydantic import TypeAdapter

from reelwright.bench.workload import BenchSize, Measurement, Request, request_for, workload_for
from reelwright.plan.backends import Backends, choose, subjects_for
from reelwright.plan.machine import Machine
from reelwright.plan.trials import read_trials
from shared.attention.modes import SPARSE, modes
from shared.errors import UserError
from shared.measurements import read_measurements
from shared.monitor import Monitor
from shared.trial.run import POLL, Answer, in_children, measure_missing
from shared.trial.verdicts import MATMULS

STAGE = "timing"
WRONG_IN_A_TRIAL = "its result on "  # the start of a trial's error message when a kernel ran but its output was wrong

Status = Literal["ok", "wrong", "failed", "skipped"]


@dataclass(frozen=True)
class SpeedRow:
    """One path, or one attention mode alone."""

    attention: str
    precision: str | None  # None for attention alone
    status: Status
    reason: str | None = None  # for any status but "ok"
    backend: str | None = None
    milliseconds: float | None = None
    runs: int | None = None
    tops: float | None = None  # 10^12 operations a second; a multiply-add counts as two
    speedup: float | None = None  # relative to the first row of its table
    error: float | None = None  # relative L2
    calculated_pass_seconds: float | None = None  # a block's time, times the number of blocks
    choices: Backends | None = None  # how it ran; the field's name is a key of the JSON report
    chunk: int | None = None


@dataclass(frozen=True)
class Speed:
    """The results of all timings."""

    model: str  # whose shapes were timed
    size: str
    frames: int
    tokens: int
    layers: int
    real_shapes: bool  # False where there is no card
    auto_fast: Backends
    auto_exact: Backends
    paths: list[SpeedRow]  # the exact one first
    attention: list[SpeedRow]  # SDPA first
    not_installed: list[str]  # attention modes


def measure_speed(machine: Machine, monitor: Monitor) -> Speed:
    """Runs the trials that are missing, then times every path and every installed attention mode."""
    workload = workload_for(machine)
    dense = [name for name in modes() if name not in SPARSE]
    installed = [name for name in dense if modes()[name].installed()]
    # The trials decide what `auto` picks and the launch shapes, and keep broken packages out of the timings.
    subjects = [*installed, *subjects_for(workload.job, workload.machine, read_measurements())]
    measure_missing(read_trials(machine), dict.fromkeys(subjects), monitor)

    fast = choose(workload.job, workload.machine, read_measurements())
    exact = choose(workload.job_with(quality="exact"), workload.machine, read_measurements())
    paths = [_request_or_row(workload, attention, precision) for attention, precision in _paths(exact, fast)]
    alone = [_request_or_row(workload, attention, None) for attention in installed]
    requests = [item for item in (*paths, *alone) if isinstance(item, Request)]
    answers = _answers(machine.device, requests, monitor)

    needs = workload.plan(quality="exact").needs
    traits = workload.model.spec.traits
    attention_operations = 4 * needs.tokens**2 * traits.heads * traits.head_width

    def table(items: list[Request | SpeedRow], operations: int) -> list[SpeedRow]:
        rows = [
            item if isinstance(item, SpeedRow) else _row(item, answers[item], operations, traits.layers)
            for item in items
        ]
        return [_with_speedup(row, rows[0]) for row in rows]

    return Speed(
        model=workload.model.id,
        size=workload.job.size,
        frames=workload.job.frames,
        tokens=needs.tokens,
        layers=traits.layers,
        real_shapes=machine.device.startswith("cuda"),
        auto_fast=fast,
        auto_exact=exact,
        paths=table(paths, needs.block_operations),
        attention=table(alone, attention_operations),
        not_installed=[name for name in dense if name not in installed],
    )


def _paths(exact: Backends, fast: Backends) -> list[tuple[str, str]]:
    """The (attention, precision) pairs to time, ending with the pair that `auto` picks.

    8-bit attention and 8-bit linears are each timed alone and together, so that an error can be traced to one of them.
    """
    precisions = exact.precision, *MATMULS
    pairs = [(attention, precision) for attention in (exact.attention, "int8") for precision in precisions]
    return list(dict.fromkeys([*pairs, (fast.attention, fast.precision)]))


def _request_or_row(workload: BenchSize, attention: str, precision: str | None) -> Request | SpeedRow:
    """What to ask of a child process, or a finished row if this cannot run."""
    options = {"attention": attention, "precision": precision or "auto", "quality": "fast" if precision else "exact"}
    try:
        return request_for(workload.model, workload.plan(**options), whole_block=precision is not None)
    except UserError as error:
        # A trial's own fault says more than the planner's refusal.
        trials = read_trials(workload.machine)
        faults = map(trials.fault, subjects_for(workload.job_with(**options), workload.machine, read_measurements()))
        reason = next(filter(None, faults), str(error))
        return SpeedRow(attention, precision, "wrong" if reason.startswith(WRONG_IN_A_TRIAL) else "skipped", reason)


def _answers(device: str, requests: list[Request], monitor: Monitor) -> dict[Request, Answer]:
    """Runs the requests in child processes: one for our own modes, and one for each third-party mode."""
    by_json = {TypeAdapter(Request).dump_json(request).decode(): request for request in requests}
    groups: dict[str | None, list[str]] = {}
    for subject, request in by_json.items():
        mode = request.backends.attention
        groups.setdefault(mode if modes()[mode].found() else None, []).append(subject)
    answers: dict[Request, Answer] = {}
    done: set[str] = set()

    def record(subject: str, answer: Answer) -> None:
        answers[by_json[subject]] = answer

    with closing(in_children("reelwright.bench.child", device, groups.values(), done, record)) as polls:
        for _ in polls:
            monitor.progress(STAGE, len(done), len(by_json))
            time.sleep(POLL)
    return answers


def _row(request: Request, answer: Answer, operations: int, layers: int) -> SpeedRow:
    """The table's row for a child's answer."""
    attention = request.backends.attention
    precision = request.backends.precision if request.whole_block else None
    if answer is None:
        return SpeedRow(attention, precision, "skipped", "the card ran out of memory")
    if fault := answer.get("fault"):
        return SpeedRow(attention, precision, "failed", fault)
    measured = Measurement(**answer)
    seconds = measured.milliseconds / 1000
    reason = why_wrong(measured.error, measured.limit)
    return SpeedRow(
        attention,
        precision,
        "wrong" if reason else "ok",
        reason,
        backend=measured.backend,
        milliseconds=measured.milliseconds,
        runs=measured.runs,
        tops=operations / seconds / 1e12,
        error=measured.error,
        calculated_pass_seconds=seconds * layers if request.whole_block else None,
        choices=request.backends,
        chunk=request.chunk if request.whole_block else None,
    )


def why_wrong(error: float, limit: float) -> str | None:
    """Why a result with this error is wrong, or None if it is not."""
    if not isfinite(error):
        return "its result holds NaN or infinity"
    return f"its error is {error:.2g}, and the limit is {limit}" if error > limit else None


def _with_speedup(row: SpeedRow, first: SpeedRow) -> SpeedRow:
    if not (row.milliseconds and first.milliseconds):
        return row
    return replace(row, speedup=first.milliseconds / row.milliseconds)
