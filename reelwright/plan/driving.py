"""Which frames of a driving video the model is shown. As in the official code, a short window is padded."""

from reelwright.job.options import ResolvedJob

FEWEST_FRAMES = 29


def denoised_frames(job: ResolvedJob, frames: int) -> int:
    """How many frames are denoised for a window of this many. Those that it lacks are dropped before decoding."""
    return max(frames, min(FEWEST_FRAMES, job.window)) if job.driving_video else frames


def back_and_forth(place: int, count: int) -> int:
    """Which of a video's `count` frames is shown at that place, if it plays backwards from its end, and so on."""
    period = max(2 * (count - 1), 1)
    place %= period
    return min(place, period - place)
