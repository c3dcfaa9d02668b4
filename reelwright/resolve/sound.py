"""A clip's sound: which parts of which files lie under its frames, and whether they can be read.

PyAV is imported only when a file is opened, since it would slow every other dry run.
"""

from fractions import Fraction
from pathlib import Path

from reelwright.job.options import ResolvedJob
from reelwright.job.values import NONE, SOURCE
from shared.errors import UserError
from shared.media.sound_track import MADE, Segment, Track, is_made, is_silent
from shared.media.timeline import Timeline
from shared.memo import remembered


def own_sound(job: ResolvedJob, first: int = 0) -> list[Segment]:
    """The sound that the job's input videos have at its frames, from frame `first` to the last.

    A clip that continues another starts with that one's last frames, and so with its last sound.
    `video`, `control_video` and `driving_video` are read from their beginning, frame for frame with the clip.
    """
    segments = []
    if job.continue_from and first < job.overlap and _has_sound(job.continue_from):
        count = _timeline(job.continue_from, job.fps).count_frames(job.fps)
        shown = count - job.overlap  # the source's frame at the clip's first, negative if the source is shorter
        segments += _sound_at(job.continue_from, job.fps, range(shown + first, count))
        first = job.overlap
    videos = (job.video, job.control_video, job.driving_video)
    followed = next((path for path in videos if path and _has_sound(path)), None)
    if followed:
        # The frames show its pictures up to one picture late. Delaying the sound by the mean halves the worst offset.
        lag = _timeline(followed, job.fps).mean_lag(range(job.frames), job.fps)
        return segments + _sound_at(followed, job.fps, range(first, job.frames), lag)
    return [*segments, Segment((job.frames - first) / job.fps)]


def video_sound(path: str, fps: int | Fraction) -> list[Segment]:
    """The sound of a whole video, whose frames are read at `fps`."""
    count = _timeline(path, fps).count_frames(float(fps))
    return _sound_at(path, fps, range(count)) if _has_sound(path) else [Segment(float(count / fps))]


def resolve_sound(audio: str | None, own: Track, format: str, keeps_own: bool = False) -> tuple[Track, list[str]]:
    """The track that a job's `audio` asks for, checked, and notices. A silent clip has an empty track.

    `own` is the sound of the clip's sources, and is as long as the clip. If `audio` is not set, `keeps_own` decides.
    Sound that the model makes is kept by default.
    """
    if audio == NONE:
        return (), []
    if audio not in (None, SOURCE):
        return _laid_under(Path(str(audio)), sum(segment.seconds for segment in own), format)
    if is_silent(own):
        return (), ["audio is source, but no input video has sound. The clip is silent."] if audio else []
    if is_made(own) and format != "mp4":
        return (), ["The model's sound is left out, because PNG frames hold none. It needs format mp4."]
    names = ", ".join(dict.fromkeys(f'"{segment.path.name}"' for segment in own if segment.path))
    if format != "mp4":
        return (), [f"The sound of {names} is left out, because PNG frames hold none. It needs format mp4."]
    if audio is None and not keeps_own and not is_made(own):
        return (), [f"The sound of {names} is left out. Set audio to source to keep it, or to none to hide this."]
    return _checked(own, " Or set audio to none.")


def _laid_under(path: Path, seconds: float, format: str) -> tuple[Track, list[str]]:
    if format != "mp4":
        raise UserError(f'audio: PNG frames cannot hold "{path.name}". Set format to mp4, or remove audio.')
    return _checked([Segment(seconds, path)])


def _checked(track: Track, other_way_out: str = "") -> tuple[Track, list[str]]:
    from shared.media.sound_check import check_segment

    from_files = [segment for segment in track if segment.path not in (None, MADE)]
    try:
        notices = [f"audio: {notice}" for segment in from_files for notice in check_segment(segment)]
    except UserError as error:
        raise UserError(f"audio: {error}{other_way_out}") from error
    return tuple(track), list(dict.fromkeys(notices))


def _sound_at(path: str, fps: int | Fraction, frames: range, delay: float = 0.0) -> list[Segment]:
    """A video's sound during these of its frames. Numbers before its first frame and after its last are silent."""
    timeline = _timeline(path, fps)
    before = len(range(frames.start, min(frames.stop, 0)))
    within = range(max(frames.start, 0), min(frames.stop, timeline.count_frames(float(fps))))
    after = len(frames) - before - len(within)
    segments = [
        Segment(float(before / fps)),
        Segment(float(len(within) / fps), Path(path), timeline.time_of(within.start, float(fps)) - delay),
        Segment(float(after / fps)),
    ]
    return [segment for segment in segments if segment.seconds]


@remembered
def _timeline(path: str, fps: int | Fraction) -> Timeline:
    from shared.media.inputs import VideoReader

    return VideoReader(path, float(fps)).timeline


def _has_sound(path: str) -> bool:
    from shared.media.sound_check import has_sound

    return has_sound(Path(path))
