"""Reads a job's images and videos, and cuts them into what each window needs."""

from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor

from models.runtime import WindowInputs
from reelwright.job.options import ResolvedJob
from reelwright.plan.schedule import Window
from reelwright.render.driving import DrivingReader
from shared.media.inputs import VideoReader, load_image, load_video
from shared.media.stills import NotAnImageError


class InputMedia:
    """A job's input files.

    Videos are read a window at a time, so RAM does not grow with their length. They stay open from one window to the
    next, so each is decoded once.
    """

    def __init__(self, job: ResolvedJob) -> None:
        self._job = job
        self._size = (job.width, job.height)
        self._anchor = self._first_picture(job.image or str(job.continue_from)) if job.svi else None
        self._image = load_image(job.image) if job.image and not job.svi else None
        self._end_image = load_image(job.end_image) if job.end_image else None
        self._references = [load_image(path) for path in job.reference_images]
        self._videos = {
            key: VideoReader(path, job.fps, self._size, job.overlap)
            for key in ("video", "control_video", "control_mask")
            if (path := getattr(job, key))
        }
        self._driving = DrivingReader(job, job.driving_video) if job.driving_video else None

    def continued_frames(self) -> list[np.ndarray]:
        """The last `overlap` frames of the clip that the job continues, if any. A shorter clip repeats its first."""
        job = self._job
        if not job.continue_from:
            return []
        ending = load_video(job.continue_from, job.fps, self._size, job.overlap, from_end=True)
        return [ending[max(index, 0)] for index in range(len(ending) - job.overlap, len(ending))]

    def for_window(self, window: Window, lead: np.ndarray | None, lead_latents: Tensor | None = None) -> WindowInputs:
        """One window's inputs. `lead` holds the frames that it continues from, and `lead_latents` their latents."""
        job = self._job
        is_first = window.index == 0
        is_last = window.start + window.frames == job.frames
        is_controlled = job.control_video and window.start < self._videos["control_video"].count
        return WindowInputs(
            window.frames,
            job.height,
            job.width,
            lead=lead,
            lead_latents=lead_latents,
            anchor=self._anchor,
            image=self._image if is_first or self._driving else None,  # every window is shown the character
            end_image=self._end_image if is_last else None,
            control_video=self._read("control_video", window) if is_controlled else None,
            control_mask=self._read("control_mask", window),
            source_video=self._read("video", window),
            control_scale=job.control_scale,
            references=self._references,
            driving=self._driving.read(window) if self._driving else None,
        )

    def close(self) -> None:
        """Closes the videos. Windows lets nobody move or delete a file that is open."""
        for video in self._videos.values():
            video.close()
        if self._driving:
            self._driving.close()

    def _first_picture(self, path: str) -> Image.Image:
        """An image, or the first frame of a video."""
        if Path(path).is_file():
            with suppress(NotAnImageError):
                return load_image(path)
        return Image.fromarray(load_video(path, self._job.fps, self._size, limit=1)[0])

    def _read(self, key: str, window: Window) -> np.ndarray | None:
        """A video's frames within the window, or its last frame if it ends before the window starts."""
        if key not in self._videos:
            return None
        video = self._videos[key]
        return video.read(min(window.start, video.count - 1), window.frames)
