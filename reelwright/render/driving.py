"""Reads an Animate 2 job's driving video, a window at a time."""

import numpy as np
from PIL import Image

from models.runtime import DrivingVideo
from reelwright.job.options import ResolvedJob
from reelwright.plan.driving import back_and_forth, denoised_frames
from reelwright.plan.schedule import Window
from reelwright.resolve.driving import driving_size, requested_area
from shared.media.inputs import VideoReader, media_size
from shared.media.letterbox import fitted_size, letterboxed


class DrivingReader:
    """A job's driving video, letterboxed to its own shape at the job's area."""

    def __init__(self, job: ResolvedJob, path: str) -> None:
        self._job = job
        own_size = media_size(path)
        self._size = driving_size(job, own_size)
        self._video = VideoReader(path, job.fps, fitted_size(own_size, self._size), job.overlap)

    def read(self, window: Window) -> DrivingVideo:
        """The window's frames and its padding. Past its end, the video plays backwards."""
        places = range(window.start, window.start + denoised_frames(self._job, window.frames))
        numbers = [back_and_forth(place, self._video.count) for place in places]
        first = min(numbers)
        stretch = self._video.read(first, max(numbers) - first + 1)

        width, height = self._size
        frames = np.empty((len(numbers), height, width, 3), np.uint8)
        for place, number in enumerate(numbers):
            frames[place] = np.asarray(letterboxed(Image.fromarray(stretch[number - first]), self._size))
        return DrivingVideo(frames, self._job.window, requested_area(self._job))

    def close(self) -> None:
        self._video.close()
