"""The record of what a render did."""

from dataclasses import dataclass

from reelwright.plan.planner import Plan


@dataclass(frozen=True)
class Facts:
    """What really ran, which may differ from what was planned."""

    plan: Plan  # after the accuracy check, and after any out-of-memory retry
    attention: str
    density: float | None = None  # the share of blocks that sparse attention computed, if it ran
    skipped_steps: tuple[int, ...] = ()  # by a step cache; numbered from 0, and on through all windows
    peak_vram: int | None = None  # bytes
