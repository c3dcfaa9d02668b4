"""A job's images and videos, cut into what each window needs."""

from collections.abc import Iterable

import numpy as np
from torch import Tensor

from models.wan.conditioning.base import Material
from models.wan.conditioning.pixels import Frames, signed
from reelwright.job.options import ResolvedJob
from reelwright.plan.schedule import Window
from shared.media.inputs import count_frames, load_image, load_video


class Footage:
    """Videos are read a window at a time, so RAM does not grow with their length."""

    def __init__(self, job: ResolvedJob) -> None:
        self._job, self._size = job, (job.width, job.height)
        self._image, self._end_image = (load_image(path) if path else None for path in (job.image, job.end_image))
        self._references = [load_image(path) for path in job.reference_images]
        self.lead: np.ndarray | None = None  # the end of the clip that the job continues
        if job.continue_from:
            ending = load_video(job.continue_from, job.fps, self._size, job.overlap, from_end=True)
            self.lead = ending[np.arange(len(ending) - job.overlap, len(ending)).clip(0)]

    def material(self, window: Window, lead: np.ndarray | None) -> Material:
        job = self._job
        is_controlled = job.control_video and window.start < count_frames(job.control_video, job.fps)
        return Material(
            window.frames,
            job.height,
            job.width,
            lead,
            self._image if window.index == 0 else None,
            self._end_image if window.start + window.frames == job.frames else None,
            self._part(job.control_video, window) if is_controlled else None,
            self._part(job.control_mask, window),
            job.control_scale,
            self._references,
        )

    def source(self, window: Window) -> Iterable[Tensor] | None:
        """The video to restyle."""
        video = self._part(self._job.video, window)
        return None if video is None else Frames(window.frames, lambda frame: signed(video[frame]))

    def _part(self, path: str | None, window: Window) -> np.ndarray | None:
        """Of a video that has ended before the window, its last frame."""
        if not path:
            return None
        start = min(window.start, count_frames(path, self._job.fps) - 1)
        return load_video(path, self._job.fps, self._size, window.frames, start=start)
