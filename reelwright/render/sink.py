"""Where a render sends its frames."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np


class FrameSink(Protocol):
    """Takes one video, a frame at a time. `reelwright.output.WriteBehind` is the sink that saves it."""

    def add_sound(self, wav: bytes) -> None:
        """Takes the sound that a model made for the next shot. That of all shots comes before `start`."""

    def start(self, attention: str) -> None:
        """Called before the first frame, with the attention that has run so far, for the video's record."""

    def write(self, frame: np.ndarray) -> None:
        """Takes the next frame, uint8 [height, width, 3]."""

    def finish(self, on_saved: Callable[[], None] = lambda: None) -> None:
        """Called after the last frame. It calls `on_saved`, perhaps later and on another thread, once all is saved."""


@dataclass(frozen=True)
class CallbackSink:
    """The sink that only hands each frame to a function."""

    on_frame: Callable[[np.ndarray], None]

    def add_sound(self, wav: bytes) -> None:
        pass

    def start(self, attention: str) -> None:
        pass

    def write(self, frame: np.ndarray) -> None:
        self.on_frame(frame)

    def finish(self, on_saved: Callable[[], None] = lambda: None) -> None:
        on_saved()
