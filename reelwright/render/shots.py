"""Renders a storyboard's shots into the store, or finds them there, and joins their frames into one clip."""

import hashlib
import math
import os
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from fractions import Fraction
from itertools import chain, islice, repeat
from pathlib import Path

import av
import numpy as np
from PIL import Image

from reelwright.catalogue.model import Model
from reelwright.job.options import ResolvedJob
from reelwright.render.facts import Facts
from reelwright.render.shot_store import note_seed, shot_key, store_folder, trim
from reelwright.render.sink import FrameSink
from reelwright.resolve.media import examine
from reelwright.resolve.shots import Storyboard
from shared.errors import UserError
from shared.files import atomic, remove
from shared.finishing.retiming import retimed_count
from shared.media.inputs import VideoReader
from shared.media.lossless import SUFFIX, DamagedFramesError, LosslessFrames, lossless_writer
from shared.monitor import Monitor

RenderShot = Callable[[int, ResolvedJob, Monitor, FrameSink], Facts]  # takes the shot's index first
# Brings frames at the job's `fps` to the delivered size and rate. The set has the frames that follow a cut.
Finish = Callable[[Iterable[np.ndarray], set[int]], Iterable[np.ndarray]]


@dataclass
class MadeShots:
    """A storyboard whose shots are on disk."""

    board: Storyboard
    stored: list[LosslessFrames] = field(default_factory=list)  # for each shot
    attentions: list[str] = field(default_factory=list)  # for each shot
    sound_files: list[Path] = field(default_factory=list)  # for each shot, if the model makes sound
    facts: list[Facts] = field(default_factory=list)  # of the shots that were rendered, and not reused

    @property
    def attention(self) -> str:
        """The attention modes that made the shots, such as "sol+int8"."""
        return "+".join(dict.fromkeys(mode for modes in self.attentions for mode in modes.split("+") if mode))

    def sounds(self) -> Iterator[bytes]:
        """Each shot's own sound, as a WAV file."""
        return (file.read_bytes() for file in self.sound_files)

    def frames(self, finish: Finish) -> Generator[np.ndarray, None, None]:
        """The whole clip at the delivered size and rate, one frame at a time."""
        board, job = self.board, self.board.job
        if not board.source_frames:
            yield from finish(self._new_frames(), board.cuts)
            return
        # The new part is finished together with the source's last frame, so that interpolation bridges the join.
        last = board.source_frames - 1
        source = islice(_source_frames(job, finish), math.floor(last * job.output_rate / job.fps) + 1)
        with_last = finish(self._new_frames(with_lead=True), {cut - last for cut in board.cuts})
        total = retimed_count(board.frames, Fraction(job.fps), job.output_rate)
        yield from islice(_then_held(chain(source, islice(with_last, 1, None))), total)

    def _new_frames(self, with_lead: bool = False) -> Iterator[np.ndarray]:
        """The kept frames of all shots. `with_lead` adds the frame that the first shot continues."""
        for index, (shot, stored) in enumerate(zip(self.board.shots, self.stored, strict=True)):
            start = shot.kept.start - (with_lead and index == 0)
            with closing(stored.frames(start)) as frames:
                yield from islice(frames, shot.kept.stop - start)


def make_shots(
    board: Storyboard,
    model: Model,
    monitor: Monitor,
    render_shot: RenderShot,
    mark: str | None = None,
    reuse: bool = True,
) -> MadeShots:
    """Renders each shot that the store lacks. The model's files must be on disk. `mark` is that of a batch's job."""
    made = MadeShots(board)
    in_use: list[Path] = []
    steps = [len(shot.job.window_starts) * shot.job.steps_run for shot in board.shots]
    for index, shot in enumerate(board.shots):
        monitor.check()
        job = shot.job
        with shot.blamed():
            if shot.continues:
                lead = _save_ending(made.stored[-1], board.shots[index - 1].kept.stop, job.overlap)
                job = job.model_copy(update={"continue_from": str(lead)})
                in_use.append(lead)
            path = store_folder() / (_key(job, model) + SUFFIX)
            sound_files = [_sound_file(path)] if board.has_made_sound else []
            in_use += [path, _attention_file(path), *sound_files]
            if reuse and _holds(path, job) and all(file.is_file() for file in sound_files):
                what = f"Shot {shot.number} is" if shot.number else "The sampled frames are"
                monitor.notice(f"{what} reused from an earlier run.")
            else:
                with _shot_monitor(monitor, sum(steps[:index]), sum(steps)) as own, _StoreSink(path, job) as sink:
                    made.facts.append(render_shot(index, job, own, sink))
            made.stored.append(LosslessFrames(path))
        made.sound_files += sound_files
        made.attentions.append(_attention_of(path))
        if mark and shot.number == 1:
            note_seed(job, model, board.job.seed, mark)
        for entry in in_use:
            with suppress(OSError):
                os.utime(entry)
        trim(in_use)
    return made


def _source_frames(job: ResolvedJob, finish: Finish) -> Iterable[np.ndarray]:
    """The kept source at the delivered size and rate. It is finished only if it has too few pixels or frames."""
    path = str(job.continue_from)
    source = examine("continue_from", path, job.fps)
    has_the_size = all(own >= wanted for own, wanted in zip(source.size, job.delivered_size, strict=True))
    has_the_rate = job.output_rate <= max(source.rate * 1.01, job.fps)
    if has_the_size and has_the_rate:
        return VideoReader(path, float(job.output_rate), job.delivered_size).frames()
    size = job.delivered_size if has_the_size else (job.width, job.height)
    return finish(VideoReader(path, job.fps, size).frames(), set())


def _then_held(frames: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """The frames, and then the last one for ever. A join that falls between two delivered frames leaves one short."""
    for frame in frames:
        yield frame
    yield from repeat(frame)


class _StoreSink(ExitStack):
    """The `FrameSink` that saves a shot. Its file appears only once `finish` is called."""

    def __init__(self, path: Path, job: ResolvedJob) -> None:
        super().__init__()
        self._path = path
        self._size = (job.width, job.height)

    def add_sound(self, wav: bytes) -> None:
        with _saving(), atomic(_sound_file(self._path)) as partial:
            partial.write_bytes(wav)

    def start(self, attention: str) -> None:
        with _saving():
            self._write = self.enter_context(lossless_writer(self._path, self._size))
            _attention_file(self._path).write_text(attention, encoding="utf-8")

    def write(self, frame: np.ndarray) -> None:
        with _saving():
            self._write(frame)

    def finish(self, on_saved: Callable[[], None] = lambda: None) -> None:
        with _saving():
            self.close()
        on_saved()


def _save_ending(stored: LosslessFrames, stop: int, count: int) -> Path:
    """Saves the `count` frames before `stop` as a folder of images, for the next shot's `continue_from`.

    The folder is named after its contents and left alone if it is there, so that an interrupted shot resumes.
    """
    start = max(stop - count, 0)
    with closing(stored.frames(start)) as frames:
        ending = np.stack(list(islice(frames, stop - start)))
    folder = store_folder() / hashlib.sha256(repr(ending.shape).encode() + ending.tobytes()).hexdigest()[:32]
    if len(list(folder.glob("*.png"))) != len(ending):
        remove(folder)
        with _saving(), atomic(folder) as partial:
            partial.mkdir()
            for number, frame in enumerate(ending):
                Image.fromarray(frame).save(partial / f"{number:04}.png", compress_level=1)
    return folder


def _key(job: ResolvedJob, model: Model) -> str:
    try:
        return shot_key(job, model)
    except OSError as error:
        raise UserError(f'"{error.filename}" cannot be read ({error.strerror}). Put it back, and run again.') from error


def _holds(path: Path, job: ResolvedJob) -> bool:
    """Whether the file is there, with all the job's frames."""
    try:
        return LosslessFrames(path).count == job.frames
    except DamagedFramesError:
        return False


def _sound_file(path: Path) -> Path:
    return path.with_suffix(".wav")


def _attention_file(path: Path) -> Path:
    return path.with_suffix(".attention")


def _attention_of(path: Path) -> str:
    with suppress(OSError, ValueError):
        return _attention_file(path).read_text(encoding="utf-8")
    return ""


@contextmanager
def _shot_monitor(monitor: Monitor, steps_before: int, all_steps: int) -> Iterator[Monitor]:
    """A monitor for one shot. It times that shot alone, and counts its steps among those of the whole clip."""

    def on_progress(stage: str, done: int, total: int) -> None:
        if stage == "denoise":
            done, total = steps_before + done, all_steps
        monitor.on_progress(stage, done, total)

    own = replace(monitor, on_progress=on_progress, seconds={})
    try:
        yield own
    finally:
        for stage, seconds in own.seconds.items():
            monitor.seconds[stage] = monitor.seconds.get(stage, 0.0) + seconds


@contextmanager
def _saving() -> Iterator[None]:
    try:
        yield
    except (OSError, av.FFmpegError) as error:
        raise UserError(
            f'The frames cannot be saved in "{store_folder()}" ({error.strerror}). Make room there, and run the same '
            "job with the same seed: it goes on where it stopped."
        ) from error
