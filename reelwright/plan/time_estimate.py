"""How long a plan will take, scaled from the durations of earlier jobs on this machine."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from math import log
from typing import NamedTuple

from reelwright.plan.calculated_time import calculated_seconds
from reelwright.plan.cards import find_card
from reelwright.plan.parallel import describe_ranks
from reelwright.plan.planner import Plan
from shared.errors import UserError
from shared.measurements import Duration, save_duration

FURTHEST = log(30)  # ignore earlier jobs with over 30 times more, or less, work


class _Stage(NamedTuple):
    """A timed stage of a job, as a piece of work that is repeated."""

    name: str  # as the monitor calls it
    work: str  # names the card and backends; only durations with the same string are compared
    operations: int
    repeats: float
    attention: str | None


def estimate_seconds(*shot_plans: Plan) -> float | None:
    """The time to denoise and decode. None until this card has done similar work; calculated for a described card."""
    estimates = list(map(_seconds_of_one, shot_plans))
    return None if None in estimates else sum(filter(None, estimates))


def _seconds_of_one(plan: Plan) -> float | None:
    if plan.machine.described:
        card = find_card(plan.machine.name)
        return calculated_seconds(card, plan.workload, plan.backends, plan.needs, plan.memory)
    total = 0.0
    for stage in _stages(plan):
        seconds = _scaled_from_nearest(stage, plan.measurements.durations)
        if seconds is None:
            return None
        total += seconds * stage.repeats
    return total


def record_times(plan: Plan, seconds: Mapping[str, float]) -> None:
    """Saves how long a finished job's stages took, for later estimates."""
    for stage in _stages(plan):
        if stage.repeats:
            duration = Duration(stage.work, stage.operations, seconds[stage.name] / stage.repeats)
            with suppress(UserError):  # a store that cannot be written must not fail a finished job
                save_duration(duration, stage.attention)


def _stages(plan: Plan) -> list[_Stage]:
    """Denoising, in passes of the transformer, and decoding, in windows."""
    needs = plan.needs
    backends = plan.backends
    workload = plan.workload

    conditions = [plan.machine.name, backends.attention, backends.precision]
    if plan.memory.mapped:
        conditions.append("from disk")
    conditions += workload.approximations.describe()
    if plan.machine.ranks:
        conditions.append(describe_ranks(plan.machine, workload.layout))
    denoise = _Stage(
        name="denoise",
        work=", ".join(conditions),
        operations=needs.blocks // needs.experts * needs.block_operations,
        repeats=workload.windows * workload.passes,
        attention=backends.attention,
    )
    decode = _Stage(
        name="decode",
        work=f"{plan.machine.name}, decode, {backends.vae}",
        operations=needs.decode_operations,
        repeats=workload.windows,
        attention=None,
    )
    return [denoise, decode]


def _scaled_from_nearest(stage: _Stage, durations: Iterable[Duration]) -> float | None:
    """The seconds for one repeat, scaled linearly from the recorded duration that is closest in operations."""

    def distance(duration: Duration) -> float:
        return abs(log(duration.operations / stage.operations))

    similar = [duration for duration in durations if duration.work == stage.work and distance(duration) <= FURTHEST]
    if not similar:
        return None
    nearest = min(similar, key=distance)
    return nearest.seconds * stage.operations / nearest.operations
