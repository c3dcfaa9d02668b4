"""When each picture of a video is on screen, and which of them a frame rate picks."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from statistics import fmean

from shared.errors import UserError

MAX_HOURS = 24
_SLACK = 0.002  # seconds: containers round timestamps to milliseconds
_COMMON_RATES = (6, 12, 15, 16, 24, 30, 32, 48, 60)  # whose period is no whole number of milliseconds


@dataclass(frozen=True)
class Timeline:
    """The times of a video's pictures, in seconds on the file's own clock, which its sound follows too.

    A picture is what the file stores. A frame is what resampling gives: the picture that is on screen at its time.
    """

    starts: Sequence[float]  # in the order of display
    end: float

    @classmethod
    def at_rate(cls, pictures: int, fps: float) -> "Timeline":
        return cls([number / fps for number in range(pictures)], pictures / fps)

    @classmethod
    def of_delays(cls, milliseconds: Sequence[int]) -> "Timeline":
        """The timeline of an animated image, which stores how long each picture is shown."""
        delays = [delay if delay > 10 else 100 for delay in milliseconds]  # as browsers play them
        unit = min(delays)
        # ComfyUI stores 16 fps as 62 ms, and 24 fps as 41. Taken literally, that would lose a frame now and then.
        rate = next((rate for rate in _COMMON_RATES if abs(1000 / rate - unit) < 1), None)
        is_regular = all(delay % unit == 0 for delay in delays)  # encoders merge equal pictures
        millisecond = 1 / (rate * unit) if rate and is_regular else 1 / 1000
        *starts, end = (time * millisecond for time in accumulate(delays, initial=0))
        return cls(starts, end)

    @property
    def seconds(self) -> float:
        return self.end - self.starts[0]

    def check_length(self, path: Path) -> None:
        """Refuses a video that is too long to be meant. Its timestamps are more likely damaged."""
        hours = self.seconds / 3600
        if hours > MAX_HOURS:
            raise UserError(
                f'"{path}" lasts {hours:,.1f} hours by its timestamps, and the limit is {MAX_HOURS}. '
                "Cut out the part that you need, or save it again if that length is wrong."
            )

    def count_frames(self, fps: float) -> int:
        return max(math.ceil((self.seconds - _SLACK) * fps), 1)

    def time_of(self, frame: int, fps: float) -> float:
        """The moment of the video that a frame shows."""
        return self.starts[0] + frame / fps

    def picture_of(self, frame: int, fps: float) -> int:
        """The number of the picture that a frame shows. Pictures are repeated or dropped, never blended."""
        return bisect_right(self.starts, self.time_of(frame, fps) + _SLACK) - 1

    def mean_lag(self, frames: range, fps: float) -> float:
        """How long after its own time a picture first appears among these frames, on average, in seconds.

        A picture has to wait for the next frame, so this is 0 only if the frames fall on the pictures' times.
        """
        lags = [
            self.time_of(frame, fps) - self.starts[picture]
            for frame in frames
            if (picture := self.picture_of(frame, fps)) != self.picture_of(frame - 1, fps)
        ]
        return fmean(lags) if lags else 0.0
