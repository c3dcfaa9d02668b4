"""Reads a job's images and videos, and cuts them into what each window needs."""

import numpy as np

from models.runtime import WindowInputs
from reelwright.job.options import ResolvedJob
from reelwright.plan.schedule import Window
from shared.media.inputs import count_frames, load_image, load_video


class InputMedia:
    """A job's input files. Videos are read a window at a time, so RAM does not grow with their length."""

    def __init__(self, job: ResolvedJob) -> None:
        self._job = job
        self._size = (job.width, job.height)
        self._image = load_image(job.image) if job.image else None
        self._end_image = load_image(job.end_image) if job.end_image else None
        self._references = [load_image(path) for path in job.reference_images]

    def continued_frames(self) -> list[np.ndarray]:
        """The last `overlap` frames of the clip that the job continues, if any. A shorter clip repeats its first."""
        job = self._job
        if not job.continue_from:
            return []
        ending = load_video(job.continue_from, job.fps, self._size, job.overlap, from_end=True)
        return [ending[max(index, 0)] for index in range(len(ending) - job.overlap, len(ending))]

    def for_window(self, window: Window, lead: np.ndarray | None) -> WindowInputs:
        """One window's inputs. `lead` holds the frames that it continues from."""
        job = self._job
        is_first = window.index == 0
        is_last = window.start + window.frames == job.frames
        is_controlled = job.control_video and window.start < count_frames(job.control_video, job.fps)
        return WindowInputs(
            window.frames,
            job.height,
            job.width,
            lead=lead,
            image=self._image if is_first else None,
            end_image=self._end_image if is_last else None,
            control_video=self._read(job.control_video, window) if is_controlled else None,
            control_mask=self._read(job.control_mask, window),
            source_video=self._read(job.video, window),
            control_scale=job.control_scale,
            references=self._references,
        )

    def _read(self, path: str | None, window: Window) -> np.ndarray | None:
        """A video's frames within the window, or its last frame if it ends before the window starts."""
        if not path:
            return None
        start = min(window.start, count_frames(path, self._job.fps) - 1)
        return load_video(path, self._job.fps, self._size, window.frames, start=start)
