"""Carries out a plan of finishing. Frames stream through, so memory does not grow with a clip's length.

Torch is imported only if a network runs.
"""

from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from reelwright.catalogue.finishing_weights import Network
from reelwright.finishing.plan import Finishing
from shared.errors import UserError
from shared.finishing.interpolation_filter import Minterpolate
from shared.finishing.resizing import resize, size_of
from shared.finishing.retiming import Interpolator, retime
from shared.finishing.rife_layout import read_rife_layout
from shared.finishing.upscaler_layout import read_upscaler_layout
from shared.media.video import WriteFrame
from shared.monitor import Monitor
from shared.weights.hub import HubError, check_or_repair, download

if TYPE_CHECKING:
    from shared.finishing.upscaling import Upscaler

STAGE = "finish"  # in progress reports, and in a result's seconds

Frames = Iterable[np.ndarray]


def with_weights_ready(plan: Finishing, monitor: Monitor) -> Finishing:
    """Downloads and tries the weights, so that nothing is sampled in vain. Returns the plan that will really run."""
    if notice := plan.download_notice():
        monitor.notice(notice)
    if plan.upscaler:
        _fetch(plan.upscaler, read_upscaler_layout, plan.downloads, monitor, "--upscaler lanczos")
    if plan.rife:
        try:
            _fetch(plan.rife, read_rife_layout, plan.downloads, monitor, "--interpolator ffmpeg")
        except UserError as error:
            if not plan.may_fall_back:
                raise
            plan = plan.with_ffmpeg(f"RIFE could not be downloaded: {error.__cause__ or error}")
            monitor.notice(plan.notices[-1])
    if plan.upscaler and plan.upscaler.layout.needs_spandrel:  # only loading tells whether spandrel knows the file
        _load_upscaler(plan, "cpu", plan.memory_limit)
    return plan


def _fetch(network: Network[Any], check: Callable[[Path], object], root: Path, monitor: Monitor, way_out: str) -> None:
    """Downloads a network if it is one of ours and missing, and checks its header."""
    try:
        if network.source and not network.source.is_on_disk(root):
            with monitor.timed("download"):
                download([network.source], root, monitor)
    except HubError as error:
        raise UserError(f'{error} Try again, put "{network.file.name}" in a model folder, or use {way_out}.') from error
    check_or_repair(partial(check, network.file), network.source, root, monitor)


class Finisher:
    """Turns a clip's frames into the delivered ones. Get one from `finisher`."""

    def __init__(self, plan: Finishing, monitor: Monitor, on_frame: WriteFrame | None) -> None:
        self._plan = plan
        self._monitor = monitor
        self._on_frame = on_frame
        self.interpolator: Interpolator = Minterpolate()
        self.upscaler: Upscaler | None = None

    def finish(self, frames: Frames, cuts: Container[int] = ()) -> Iterator[np.ndarray]:
        """The frames at the delivered size and rate. `cuts` numbers the frames that start a new shot."""
        plan = self._plan
        frames = self._watched(frames)
        retimed = partial(retime, source_fps=plan.source.fps, output_fps=plan.fps, cuts=cuts)
        if plan.resizes_first:
            return retimed(self._resized(frames), interpolator=self.interpolator)
        return self._resized(retimed(frames, interpolator=self.interpolator))

    def write_all(self, finished: Frames, write: WriteFrame) -> None:
        """Writes the finished frames, and reports progress after each."""
        total = self._plan.output.frames
        self._monitor.progress(STAGE, 0, total)
        for done, frame in enumerate(finished, start=1):
            write(frame)
            self._monitor.progress(STAGE, done, total)

    def _watched(self, frames: Frames) -> Iterator[np.ndarray]:
        for frame in frames:
            if self._on_frame and size_of(frame) == self._plan.source.size:
                self._on_frame(frame)
            yield frame

    def _resized(self, frames: Frames) -> Iterator[np.ndarray]:
        size = self._plan.size
        for frame in frames:
            if self.upscaler and size_of(frame) != size:  # a kept source may have the size already
                yield from self.upscaler.upscale([frame], size, lambda done, total: self._monitor.check())
            else:
                yield from resize([frame], size)


@contextmanager
def finisher(plan: Finishing, monitor: Monitor, on_frame: WriteFrame | None = None) -> Iterator[Finisher]:
    """Yields a `Finisher` with its networks loaded, times it, and frees them at the end.

    `on_frame` sees each frame before it is finished.
    """
    tools = Finisher(plan, monitor, on_frame)
    with monitor.timed(STAGE), ExitStack() as stack:
        if plan.uses_networks:
            free = stack.enter_context(_on_the_device(plan))
            stack.callback(vars(tools).clear)  # a traceback may hold on to the finisher
            if plan.rife:
                tools.interpolator = _load_rife(plan)
            if plan.upscaler:
                tools.upscaler = _load_upscaler(plan, plan.machine.device, free - plan.interpolator_bytes)
        yield tools


def peak_vram(plan: Finishing) -> int | None:
    """The most VRAM that this process has held since it last sampled, if the finishing ran on a CUDA card."""
    if not (plan.uses_networks and plan.machine.device.startswith("cuda")):
        return None
    import torch

    return torch.cuda.max_memory_reserved(plan.machine.device)


@contextmanager
def _on_the_device(plan: Finishing) -> Iterator[int]:
    """Holds tensors to the memory budget. Yields the bytes that models which are still loaded leave of it."""
    import torch

    from shared.memory.device import capped, release

    device = torch.device(plan.machine.device)
    try:
        with capped(device, plan.memory_limit):
            yield plan.memory_limit - (torch.cuda.memory_allocated(device) if device.type == "cuda" else 0)
    except torch.OutOfMemoryError as error:
        raise UserError(
            "The card ran out of memory while finishing. Close other programs that use it, or choose a smaller "
            "output_size or the interpolator ffmpeg."
        ) from error
    finally:
        release(device)


def _load_rife(plan: Finishing) -> Interpolator:
    import torch

    from shared.finishing.rife import Rife

    assert plan.rife
    return Rife(plan.rife.file, torch.device(plan.machine.device))


def _load_upscaler(plan: Finishing, device: str, budget: int) -> "Upscaler":
    import torch

    from shared.finishing.upscaling import Upscaler

    assert plan.upscaler
    return Upscaler(plan.upscaler.file, torch.device(device), budget)
