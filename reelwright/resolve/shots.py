"""The storyboard of a resolved job: the kept source and the shots that make up its clip, in order."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from itertools import accumulate

from reelwright.catalogue.model import Model
from reelwright.job.options import ResolvedJob
from reelwright.job.shots import SHOT_BEFORE, unpacked
from reelwright.resolve.sound import own_sound, video_sound
from shared.errors import UserError
from shared.media.sound_track import MADE, Segment


@dataclass(frozen=True)
class ResolvedShot:
    """A part of a clip that one plain job renders."""

    job: ResolvedJob
    kept: range  # the job's frames that are in the clip
    number: int | None  # from 1; None in a job without `shots`

    @property
    def continues(self) -> bool:
        """Whether it carries on from the shot before."""
        return self.job.continue_from == SHOT_BEFORE

    def blamed(self) -> AbstractContextManager[None]:
        return blaming_shot(self.number)


@dataclass(frozen=True)
class Storyboard:
    """What a clip is made of. Frames are counted at the job's `fps`."""

    job: ResolvedJob
    shots: tuple[ResolvedShot, ...]
    source_frames: int  # of `continue_from`, if it is kept
    has_made_sound: bool = False  # the model makes sound with the frames

    @property
    def is_plain(self) -> bool:
        """Whether the clip is just what one job renders."""
        return not (self.job.shots or self.job.keep_source)

    @property
    def frames(self) -> int:
        return self.source_frames + sum(len(shot.kept) for shot in self.shots)

    @property
    def cuts(self) -> set[int]:
        """The frames at which a shot starts afresh, apart from the clip's first."""
        ends = accumulate(len(shot.kept) for shot in self.shots)
        following = zip(ends, self.shots[1:], strict=False)
        return {self.source_frames + end for end, shot in following if not shot.continues}

    def own_sound(self) -> list[Segment]:
        """The sound that the model makes, or else that the input videos have, at the clip's frames."""
        segments = video_sound(str(self.job.continue_from), self.job.fps) if self.source_frames else []
        for shot in self.shots:
            if self.has_made_sound:
                segments.append(Segment(len(shot.kept) / self.job.fps, MADE, shot.kept.start / self.job.fps))
            else:
                segments += own_sound(shot.job.model_copy(update={"frames": shot.kept.stop}), first=shot.kept.start)
        return segments

    def describe(self) -> list[str]:
        """The lines of the plan that give the clip's seconds and windows, and those of each shot."""
        windows = sum(len(shot.job.window_starts) for shot in self.shots)
        whole = f"Length: {self._seconds(self.frames)}, {self.frames} frames at {self.job.fps} fps, {_windows(windows)}"
        if self.source_frames:
            whole += f"; the first {self._seconds(self.source_frames)} are the source's"
        return [whole, *(self._describe_shot(shot) for shot in self.shots if shot.number)]

    def _describe_shot(self, shot: ResolvedShot) -> str:
        if shot.job.continue_from:
            start = f"continues {SHOT_BEFORE if shot.continues else 'the source'}"
        else:
            start = "starts from its image" if shot.job.image else "starts afresh"
        return f"Shot {shot.number}: {self._seconds(len(shot.kept))}, {_windows(len(shot.job.window_starts))}, {start}"

    def _seconds(self, frames: int) -> str:
        return f"{round(frames / self.job.fps, 2):g} s"


def storyboard_of(job: ResolvedJob, model: Model) -> Storyboard:
    """The storyboard of any resolved job. One without `shots` has a single shot."""
    takes = unpacked(job, model.definition.frame_counts)
    shots = tuple(ResolvedShot(*take, number if job.shots else None) for number, take in enumerate(takes, start=1))
    makes_sound = model.spec.traits.makes_sound
    if not job.keep_source:
        return Storyboard(job, shots, 0, makes_sound)
    from shared.media.inputs import count_frames  # PyAV and NumPy would slow every other dry run

    return Storyboard(job, shots, count_frames(str(job.continue_from), job.fps), makes_sound)


@contextmanager
def blaming_shot(number: int | None) -> Iterator[None]:
    """Makes a `UserError` name the shot, if there is a number."""
    try:
        yield
    except UserError as error:
        if number is None:
            raise
        raise UserError(f"shot {number}: {error}") from error


def _windows(count: int) -> str:
    return "1 window" if count == 1 else f"{count} windows"
