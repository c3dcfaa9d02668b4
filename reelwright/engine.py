"""`Engine`, the way for a Python program to make many videos. It is a thin layer over `Runner`."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from threading import Event, Lock, Thread, current_thread
from typing import TYPE_CHECKING, Any, Self, TypeVar

from reelwright.job.options import Job
from reelwright.job.settings import CardSettings, load_settings
from reelwright.result import Result
from reelwright.runner import Runner
from shared.errors import Cancelled, UserError
from shared.monitor import Monitor
from shared.relay import Relay

if TYPE_CHECKING:
    import numpy as np

T = TypeVar("T")


@dataclass(frozen=True)
class Progress:
    """How far a job is within one stage, such as 3 of the 20 steps of "denoise"."""

    stage: str
    done: int
    total: int


OnProgress = Callable[[Progress], object]


class Frames:
    """An iterator over a job's frames, each uint8 [height, width, 3]. Dropping it stops the job, as `close` does."""

    def __init__(self, job: Job, notices: list[str], relay: "Relay[np.ndarray]") -> None:
        self.job = job  # resolved, so it holds the seed
        self.notices = notices  # grows while the job runs
        self._relay = relay
        weakref.finalize(self, relay.close)  # this also runs when the program ends

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> "np.ndarray":
        return self._relay.take()

    def close(self) -> None:
        """Stops the job, and returns once the engine is free for the next."""
        self._relay.close()


@dataclass(frozen=True)
class _Running:
    """The job that an engine is running."""

    thread: Thread
    cancelled: Event
    cancel: Callable[[], None]


class Engine:
    """Runs jobs one at a time, and keeps their models loaded until it is closed. Use it as a context manager."""

    def __init__(self, **settings: Any) -> None:
        """Takes any setting, such as `output_dir` or `vram`, in place of the saved one. Nothing is saved."""
        self._given = settings
        self._runner = Runner(load_settings().changed(**settings))
        self._busy = Lock()
        self._running: _Running | None = None
        self._open_frames: weakref.WeakSet[Frames] = weakref.WeakSet()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def plan(self, job: Job, *, card: str | None = None, system: str | None = None) -> Result:
        """The result of a dry run, here or on a `card` such as "rtx4070". It loads no weights and imports no torch."""
        if card is None:
            if system is not None:
                raise UserError('system belongs to a card that is not here. Name one, like card="rtx4070".')
            return self._runner.prepare(job).planned()
        # The saved device and limits are those of this machine.
        settings = self._runner.settings.model_dump(exclude={"device"}, exclude_unset=True)
        described = {"card": card, "system": system, "vram": self._given.get("vram"), "ram": self._given.get("ram")}
        return Runner(CardSettings.parse(settings | described)).prepare(job).planned()

    def generate(self, job: Job, *, on_progress: OnProgress | None = None) -> Result:
        """Makes a video. Raises `UserError` for a job that cannot be done, and `Cancelled` after `cancel`."""
        cancelled = Event()
        monitor = _monitor(on_progress, cancelled, notices=[])
        return self._run_alone(partial(self._runner.generate, job, monitor), cancelled, cancelled.set)

    def frames(self, job: Job, *, on_progress: OnProgress | None = None) -> Frames:
        """The frames that `generate` would encode, with no file. The job is checked now, and runs as they are read."""
        task = self._runner.prepare(job)
        notices = list(task.notices)
        if task.job.audio not in (None, "none"):
            notices.append("audio has no effect, since frames carry no sound. Use generate for a video with sound.")

        def render(relay: "Relay[np.ndarray]") -> None:
            def write(frame: "np.ndarray") -> None:
                relay.give(frame.copy())  # the caller may draw on it, while the next window continues from ours

            monitor = _monitor(on_progress, relay.stopped, notices)
            self._run_alone(partial(self._runner.stream, task, monitor, write), relay.stopped, relay.stop)

        frames = Frames(task.job, notices, Relay(render))
        self._open_frames.add(frames)
        return frames

    def cancel(self) -> None:
        """Makes the running job, if there is one, raise `Cancelled` soon. Any thread or callback may call this."""
        if running := self._running:
            running.cancel()

    def close(self) -> None:
        """Stops the running job, waits for it, and frees the models. A later job loads them again."""
        running = self._running
        if running and running.thread is current_thread():
            raise UserError("An engine cannot be closed from its own job's callback. Call cancel there.")
        self.cancel()
        for frames in list(self._open_frames):
            frames.close()
        with self._busy:
            self._runner.unload()

    def _run_alone(self, work: Callable[[], T], cancelled: Event, cancel: Callable[[], None]) -> T:
        """Does a job's work as the only job. It waits for one that is stopping, but any other might never end."""
        before = self._running
        is_stopping = before is not None and before.cancelled.is_set() and before.thread is not current_thread()
        if not self._busy.acquire(blocking=is_stopping):
            raise UserError(
                "The engine runs one job at a time, and another has not ended. Wait for it, cancel it, or close the "
                "iterator that frames gave."
            )
        try:
            self._running = _Running(current_thread(), cancelled, cancel)
            return work()
        except (Cancelled, KeyboardInterrupt) as stop:
            # Whoever keeps the exception, as a notebook does, would keep the models alive through its traceback.
            raise stop.with_traceback(None) from None
        finally:
            self._running = None
            self._busy.release()


def _monitor(on_progress: OnProgress | None, cancelled: Event, notices: list[str]) -> Monitor:
    def report(stage: str, done: int, total: int) -> None:
        if on_progress:
            on_progress(Progress(stage, done, total))

    return Monitor(on_progress=report, is_cancelled=cancelled.is_set, notices=notices)
