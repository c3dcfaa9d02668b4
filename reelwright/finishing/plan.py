"""How a clip will be finished. Everything is checked here, before any sampling, and without torch."""

from dataclasses import dataclass, replace
from fractions import Fraction
from math import ceil, prod
from pathlib import Path
from typing import TypeVar

from reelwright.catalogue.finishing_weights import Network, find_rife, find_upscaler
from reelwright.job.options import Job
from reelwright.job.settings import Settings
from reelwright.job.values import INTERPOLATORS, UPSCALERS
from reelwright.plan.machine import Machine
from shared.errors import UserError
from shared.finishing.rife_layout import RifeLayout
from shared.finishing.upscaler_layout import UpscalerLayout
from shared.media.sound_track import Track
from shared.memory.plan import GIB
from shared.weights.hub import HubSource, readable_size

Size = tuple[int, int]
AnyJob = TypeVar("AnyJob", bound=Job)

_RIFE_HEADROOM = 1.25  # for cuDNN's workspace and the allocator's slack
_FILTER_BYTES_PER_PIXEL = 300  # of RAM, for FFmpeg's filter
_NOTICED_CROP = 0.9  # a crop that keeps less of the picture gets a notice


@dataclass(frozen=True)
class Footage:
    """The size, the rate and the length of some frames."""

    size: Size
    fps: Fraction
    frames: int

    def __str__(self) -> str:
        return f"{self.size[0]}x{self.size[1]} at {float(self.fps):.5g} fps"


@dataclass(frozen=True)
class Finishing:
    """The plan of one clip's finishing."""

    source: Footage
    size: Size  # as delivered
    fps: Fraction  # as delivered
    sound: Track
    machine: Machine
    downloads: Path
    upscaler: Network[UpscalerLayout] | None = None  # None: Lanczos
    rife: Network[RifeLayout] | None = None  # None: FFmpeg's filter
    may_fall_back: bool = False  # from RIFE to FFmpeg's filter
    notices: tuple[str, ...] = ()

    @property
    def output(self) -> Footage:
        return Footage(self.size, self.fps, ceil(self.source.frames * self.fps / self.source.fps))

    @property
    def changes_picture(self) -> bool:
        return (self.size, self.fps) != (self.source.size, self.source.fps)

    @property
    def interpolates(self) -> bool:
        """Whether new frames are made. A rate that divides the source's only drops some."""
        return self.source.fps % self.fps != 0

    @property
    def uses_networks(self) -> bool:
        return bool(self.rife or self.upscaler)

    @property
    def resizes_first(self) -> bool:
        """The cheaper order: an upscaler gets the fewer frames, or else the interpolator gets the smaller ones."""
        return self.fps > self.source.fps if self.upscaler else prod(self.size) < prod(self.source.size)

    @property
    def interpolated_size(self) -> Size:
        return self.size if self.resizes_first else self.source.size

    @property
    def memory_limit(self) -> int:
        """The bytes that tensors may take on the device."""
        return self.machine.budget.vram - self.machine.budget.context

    @property
    def interpolator_bytes(self) -> int:
        """The interpolator's peak on the device. FFmpeg's filter counts only where the device's memory is the RAM."""
        if self.rife:
            return int(_RIFE_HEADROOM * self.rife.layout.peak_bytes(self.interpolated_size, self._is_half))
        takes_ram = self.interpolates and self.machine.budget.unified
        return _FILTER_BYTES_PER_PIXEL * prod(self.interpolated_size) if takes_ram else 0

    @property
    def peak_bytes(self) -> int:
        """The peak on the device. The upscaler's tiles are fitted into what the interpolator leaves."""
        if not self.upscaler:
            return self.interpolator_bytes
        room = self.memory_limit - self.interpolator_bytes
        cost = self.upscaler.layout.cost(self.source.size, self.size, room, half=self._is_half)
        return self.interpolator_bytes + cost.peak_bytes

    @property
    def methods(self) -> dict[str, str]:
        """The names of the methods that run, by job key, for the plan and for the video's record."""
        methods = {}
        if self.size != self.source.size:
            methods["upscaler"] = self.upscaler.layout.name if self.upscaler else "Lanczos"
        if self.interpolates:
            methods["interpolator"] = self.rife.layout.name if self.rife else "FFmpeg's filter"
        return methods

    def missing_sources(self) -> list[HubSource]:
        """The weights that are still to be downloaded."""
        sources = [network.source for network in (self.upscaler, self.rife) if network]
        return [source for source in sources if source and not source.is_on_disk(self.downloads)]

    def download_notice(self) -> str | None:
        if not (missing := self.missing_sources()):
            return None
        names = " and ".join(Path(source.path).name for source in missing)
        size = readable_size(sum(source.bytes_to_fetch(self.downloads) for source in missing))
        return f'Finishing needs {names}, a download of about {size} into "{self.downloads}".'

    def describe(self) -> list[str]:
        """The plan's lines about finishing, if there is any."""
        lines = []
        if self.changes_picture:
            line = f"Finishing: {self.source} to {self.output}, {self.output.frames:,} frames"
            if self.methods:
                line += f", by {' and '.join(self.methods.values())}"
            if self.peak_bytes:
                budget = self.machine.budget
                line += f"; {(self.peak_bytes + budget.context) / GIB:.1f} of {budget.vram / GIB:.1f} GiB"
            lines.append(line)
        return [*lines, *self.describe_sound()]

    def describe_sound(self) -> list[str]:
        """The line that names the sound's files, unless the clip is silent."""
        names = dict.fromkeys(segment.path.name for segment in self.sound if segment.path)
        return [f"Sound: {', '.join(names)}"] if names else []

    def with_ffmpeg(self, reason: str) -> "Finishing":
        """The same plan with FFmpeg's filter in place of RIFE, and a notice that starts with the reason."""
        _require_filter()
        notice = f"{reason} So FFmpeg's filter interpolates, which is slower and smears fast motion."
        return replace(self, rife=None, notices=(*self.notices, notice))

    @property
    def _is_half(self) -> bool:
        return self.machine.device.startswith("cuda")


def plan_finishing(
    job: Job, source: Footage, size: Size, fps: Fraction, sound: Track, machine: Machine, settings: Settings
) -> Finishing:
    """Plans the way from `source` to this size and rate, by the job's methods. Raises `UserError` if there is none."""
    plan = Finishing(source, size, fps, sound, machine, settings.downloads)
    if job.output_size and job.format != "png" and (size[0] % 2 or size[1] % 2):
        raise UserError(f"output_size: an mp4 needs even sides. Write {size[0] + size[0] % 2}x{size[1] + size[1] % 2}.")
    plan = _with_interpolator(_with_upscaler(plan, job, settings), job, settings)
    if plan.peak_bytes > plan.memory_limit and plan.rife and plan.may_fall_back:
        plan = plan.with_ffmpeg("RIFE does not fit in memory at this size.")
    if plan.peak_bytes > plan.memory_limit:
        raise UserError(
            f"Finishing at {plan.output} needs {plan.peak_bytes / GIB:.1f} GiB, and {plan.memory_limit / GIB:.1f} "
            "are free for it. Choose a smaller output_size, or the upscaler lanczos or the interpolator ffmpeg."
        )
    return plan


def with_found_weights(job: AnyJob, settings: Settings) -> AnyJob:
    """The job with absolute paths for an `interpolator` or `upscaler` that is a file. Their headers are checked."""
    found = {}
    if job.interpolator and job.interpolator not in INTERPOLATORS:
        found["interpolator"] = str(find_rife(job.interpolator, settings).file)
    if job.upscaler and job.upscaler not in UPSCALERS:
        found["upscaler"] = str(find_upscaler(job.upscaler, settings).file)
    return job.model_copy(update=found)


def _with_upscaler(plan: Finishing, job: Job, settings: Settings) -> Finishing:
    if plan.size == plan.source.size:
        is_asked = job.upscaler and job.output_size
        return _noting(plan, "upscaler has no effect: the size stays the same.") if is_asked else plan
    from shared.finishing.resizing import enlarges, kept_share  # NumPy would slow every other dry run

    if (kept := kept_share(plan.source.size, plan.size)) < _NOTICED_CROP:
        plan = _noting(
            plan,
            f"output_size {job.output_size} has another shape than {plan.source.size[0]}x{plan.source.size[1]}, so "
            f"the crop keeps the middle {kept:.0%} of the picture.",
        )
    if job.upscaler in (None, "lanczos"):
        return plan
    if not enlarges(plan.source.size, plan.size):
        return _noting(plan, "upscaler has no effect: nothing is enlarged, so Lanczos scales the frames.")
    return replace(plan, upscaler=find_upscaler(str(job.upscaler), settings))


def _with_interpolator(plan: Finishing, job: Job, settings: Settings) -> Finishing:
    if not plan.interpolates:
        is_asked = job.interpolator and job.output_fps
        return _noting(plan, "interpolator has no effect: this rate needs no new frames.") if is_asked else plan
    name = job.interpolator or "auto"
    if name == "ffmpeg":
        _require_filter()
        return plan
    return replace(plan, rife=find_rife(name, settings), may_fall_back=name == "auto")


def _require_filter() -> None:
    from shared.finishing.interpolation_filter import has_minterpolate  # PyAV would slow every other dry run

    if not has_minterpolate():
        raise UserError("This build of PyAV lacks FFmpeg's minterpolate filter. Give a RIFE file as the interpolator.")


def _noting(plan: Finishing, notice: str) -> Finishing:
    return replace(plan, notices=(*plan.notices, notice))
