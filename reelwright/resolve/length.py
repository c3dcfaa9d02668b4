"""Turns a length in seconds into frames that a model can make."""

from reelwright.job.frame_counts import FrameCounts
from reelwright.job.options import ResolvedJob
from reelwright.job.shots import first_kept
from reelwright.job.values import MAX_FRAMES, SOURCE
from reelwright.resolve.media import SETS_LENGTH, examine
from shared.errors import UserError


def frames_in(seconds: float, fps: int) -> int:
    """The nearest whole number of frames, and at least one."""
    return max(round(seconds * fps), 1)


def frames_for(seconds: float | str, job: ResolvedJob, counts: FrameCounts, is_trimmed: bool) -> tuple[int, list[str]]:
    """The frames to make so that the job adds `seconds` to the clip, and notices.

    That is the nearest count that the model can make or, if the surplus will be trimmed, the next one up.
    """
    if seconds == SOURCE:
        return _frames_of_source(job, counts)
    lead = first_kept(job)
    wanted = lead + frames_in(float(seconds), job.fps)
    frames = counts.at_least(wanted)
    _check_limit(frames, job)
    if is_trimmed:
        return frames, []
    if frames - wanted > counts.step / 2 and frames - counts.step > max(lead, 1):
        frames = counts.at_most(frames - 1)
    if abs(frames - wanted) <= 1:
        return frames, []
    made = round((frames - lead) / job.fps, 2)
    return frames, [f"seconds {float(seconds):g} became {made:g}: the model needs {counts} frames."]


def _frames_of_source(job: ResolvedJob, counts: FrameCounts) -> tuple[int, list[str]]:
    """As many of an input video's frames as the model can make."""
    key = next((key for key in SETS_LENGTH if getattr(job, key)), None)
    if not key:
        raise UserError(
            "seconds is source, but there is no video or control_video to take the length from, and no driving_video. "
            "Give a number."
        )
    length = examine(key, getattr(job, key), job.fps).frames
    frames = counts.at_most(length)
    _check_limit(frames, job)
    if frames == length:
        return frames, []
    return frames, [f"{frames} of the {length} frames of {key} are used: the model needs {counts}."]


def _check_limit(frames: int, job: ResolvedJob) -> None:
    if frames > MAX_FRAMES:
        raise UserError(
            f"seconds: that is {frames:,} frames, and the limit is {MAX_FRAMES:,}. At {job.fps} frames a second, ask "
            f"for {(MAX_FRAMES - 1) // job.fps} seconds at most."
        )
