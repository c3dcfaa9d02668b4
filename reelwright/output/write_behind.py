"""Compresses and saves a clip on a thread, so that the card can go on decoding, and then start the next job."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Self

import numpy as np

from reelwright.output.writer import ClipWriter
from shared.background import Background
from shared.media.video import WriteFrame
from shared.memory.plan import MIB
from shared.monitor import Monitor

MOST_WAITING_BYTES = 96 * MIB  # of frames that wait for the encoder: a clip of 832x480x81
MOST_WAITING_FRAMES = 96


def frames_that_may_wait(size: tuple[int, int]) -> int:
    return min(MOST_WAITING_FRAMES, math.ceil(MOST_WAITING_BYTES / (3 * math.prod(size))))


class WriteBehind:
    """The frame sink that runs a `ClipWriter` on a thread. Render inside it as a context manager, and then `wait`.

    An error inside the context deletes the draft, unless all its frames had come.
    """

    def __init__(
        self, clip: ClipWriter, monitor: Monitor, backlog: int, on_frame: WriteFrame | None, earlier: Self | None
    ) -> None:
        """`backlog` is how many frames may wait. `on_frame` sees each one, on the caller's thread.

        This clip starts once the `earlier` one has ended, so that only one encoder and one backlog take memory.
        """
        self._clip = clip
        self._monitor = monitor
        self._on_frame = on_frame
        self._earlier = earlier
        self._has_all_frames = False
        self._open_clip = ExitStack()
        self._writer = Background("writer", backlog)

    def __enter__(self) -> Self:
        self._open_clip.enter_context(self._clip)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None:
            return
        if self._has_all_frames:
            self._writer.join()
        else:
            self._writer.stop()
        self._open_clip.__exit__(kind, error, traceback)

    def add_sound(self, wav: bytes) -> None:
        with self._monitor.timed("write"):
            self._writer.submit(partial(self._clip.add_sound, wav))

    def start(self, attention: str) -> None:
        with self._monitor.timed("write"):
            if self._earlier:
                self._earlier.join()
            self._earlier = None  # or each clip of a night would keep all before it alive
            self._writer.submit(partial(self._clip.start, attention))

    def write(self, frame: np.ndarray) -> None:
        with self._monitor.timed("write"):
            if self._on_frame:
                self._on_frame(frame)
            self._writer.submit(partial(self._clip.write, frame))

    def finish(self, on_saved: Callable[[], None] = lambda: None) -> None:
        def save() -> None:
            with self._open_clip:
                self._clip.finish()
                on_saved()

        with self._monitor.timed("write"):
            self._writer.submit(save)
        self._has_all_frames = True

    def join(self) -> None:
        """Returns once the writing has ended, well or not."""
        self._writer.join()

    def wait(self) -> Path:
        """The video's path, once the file is whole. Raises `UserError` if it could not be saved."""
        self._writer.join()
        with self._open_clip:
            self._writer.wait()
        return self._clip.path
