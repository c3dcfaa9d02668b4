"""The benchmark's results as one object, and as JSON that is safe to share."""

import json
from dataclasses import asdict, dataclass
from math import isfinite
from pathlib import Path
from typing import Any

from reelwright.bench.model import ModelCheck
from reelwright.bench.privacy import anonymous
from reelwright.bench.speed import Speed
from reelwright.plan.machine import Machine
from reelwright.versions import versions
from shared.memory.plan import GIB

VERSION = 1
FREE_TEXT = "reason", "fault", "notices", "model", "unrecordable"  # the fields that may hold a path or a name


@dataclass(frozen=True)
class TestedCard:
    """The device on which the benchmark ran."""

    name: str
    device: str
    capability: tuple[int, int] | None  # that the kernels are chosen for
    usable_gib: float


@dataclass(frozen=True)
class BenchReport:
    """Everything that the benchmark found. The fields' names are the keys of the JSON report."""

    versions: dict[str, str]
    card: TestedCard
    speed: Speed
    model_wanted: bool  # if so and `weights` is None, that check was stopped
    weights: ModelCheck | None = None

    @property
    def passed(self) -> bool:
        """Whether nothing failed or gave a wrong result. Skipped rows do not count."""
        if self.model_wanted and not self.weights:
            return False
        statuses = [row.status for row in (*self.speed.paths, *self.speed.attention)]
        if self.weights:
            if self.weights.fault or any(clip.fault for clip in self.weights.clips):
                return False
            statuses += [path.status for path in self.weights.paths]
        return not {"wrong", "failed"} & set(statuses)

    def to_json(self) -> str:
        fields = asdict(self)
        if self.weights:
            del fields["weights"]["side_by_side"]  # it is named after the prompt
        return json.dumps({"version": VERSION, "passed": self.passed, **_shareable(fields)})


def report_on(machine: Machine, speed: Speed, model_wanted: bool) -> BenchReport:
    """A report of the timings, to which a model's check can be added."""
    card = TestedCard(machine.name, machine.device, machine.capability, round(machine.budget.vram / GIB, 1))
    return BenchReport(versions(), card, speed, model_wanted)


def _shareable(value: Any, key: str = "") -> Any:
    """The value as JSON can hold it, without folders or the user's name. `key` is the field that it is in."""
    if isinstance(value, dict):
        return {name: _shareable(item, name) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_shareable(item, key) for item in value]
    if isinstance(value, Path):
        return value.name
    if isinstance(value, float) and not isfinite(value):
        return None  # JSON has no NaN or infinity, and the row's reason says what happened
    return anonymous(value) if isinstance(value, str) and key in FREE_TEXT else value
