"""A job's steps, without torch: what each does, and the runs of them that share their weights."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Step:
    index: int  # in the whole schedule
    guidance: float = 1.0
    skip_layers: tuple[int, ...] = ()  # in the negative pass
    zero: bool = False  # predicts no velocity, without asking the model

    @property
    def passes(self) -> int:
        return 0 if self.zero else 1 if self.guidance == 1 else 2


@dataclass(frozen=True)
class Phase:
    expert: int  # 0 is the only one, or the one for high noise
    loras: tuple[tuple[Path, float], ...]
    steps: tuple[Step, ...]
