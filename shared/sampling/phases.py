"""A job's denoising steps, and the phases that they fall into. Imports no torch."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Step:
    """What one denoising step does."""

    index: int  # in the whole schedule
    guidance: float = 1.0
    skip_layers: tuple[int, ...] = ()  # in the negative pass
    zero: bool = False  # CFG-Zero*: the velocity is zero, and the model does not run

    @property
    def passes(self) -> int:
        """How often the transformer runs: guidance adds a pass for the negative prompt."""
        if self.zero:
            return 0
        return 1 if self.guidance == 1 else 2


@dataclass(frozen=True)
class Phase:
    """Consecutive steps that run on the same weights: one expert, and one set of LoRA strengths."""

    expert: int  # 0 is the only one, or the one for high noise
    loras: tuple[tuple[Path, float], ...]  # each with its strength
    steps: tuple[Step, ...]
