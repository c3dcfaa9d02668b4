"""The numbers of frames that a model can make, such as Wan's 1, 5, 9 and so on."""

from dataclasses import dataclass


@dataclass(frozen=True)
class FrameCounts:
    """`fewest` frames, and every `step` more. The defaults allow any number."""

    step: int = 1
    fewest: int = 1

    def __str__(self) -> str:
        return f"{self.step}n + {(self.fewest - 1) % self.step + 1}"

    def at_most(self, frames: int) -> int:
        """The largest count that is not above `frames`, or else the fewest."""
        return self.fewest + max(frames - self.fewest, 0) // self.step * self.step

    def at_least(self, frames: int) -> int:
        """The smallest count that is not below `frames`."""
        return self.at_most(frames + self.step - 1)

    def nearest(self, frames: int, limit: int) -> int:
        """The nearest count that is not above `limit`. A tie is rounded down."""
        return self.at_most(min(frames + (self.step - 1) // 2, limit))
