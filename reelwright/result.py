"""The outcome of a job, as Python gets it and as `--json` prints it."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from reelwright.job.options import Job


@dataclass(frozen=True)
class Result:
    """What became of one job."""

    status: Literal["done", "planned", "skipped", "failed"]
    job: Job | None = None  # resolved; None if the job was invalid
    output: Path | None = None
    attention: str | None = None  # what really ran, or for a planned job what would
    notices: list[str] = field(default_factory=list)
    error: str | None = None
    seconds: dict[str, float] = field(default_factory=dict)  # by stage
    peak_vram: int | None = None  # bytes
    plan: str | None = None  # in words
    density: float | None = None  # the share of blocks that sparse attention computed, where it ran
    skipped_steps: list[int] = field(default_factory=list)  # by a step cache

    def to_json(self) -> str:
        job = self.job.model_dump() if self.job else None
        seconds = {stage: round(value, 3) for stage, value in self.seconds.items()}
        return json.dumps(vars(self) | {"job": job, "seconds": seconds}, default=str)
