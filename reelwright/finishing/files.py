"""Finishes videos that exist, ours or anybody's. Each gives a new mp4 in the output folder, and is itself only read."""

import math
import os
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import av

from reelwright.finishing.plan import Finishing, Footage, plan_finishing, with_found_weights
from reelwright.finishing.stage import STAGE, finisher, peak_vram, with_weights_ready
from reelwright.job.options import FINISHING, Job
from reelwright.job.paths import unquoted
from reelwright.job.settings import Settings, load_settings
from reelwright.job.values import sides_of
from reelwright.output import check_writable, clear_leftovers, read_record, recorded_job, save
from reelwright.output.record import record_text
from reelwright.plan.machine import Machine, read_machine
from reelwright.resolve.sound import resolve_sound, video_sound
from reelwright.result import Result
from shared.errors import UserError
from shared.files import exists
from shared.folders import user_path
from shared.media.inputs import VideoReader, media_size
from shared.media.names import safe_name
from shared.media.rate import exact_rate, own_rate
from shared.media.remux import can_remux, remux
from shared.media.sources import Images, open_source
from shared.media.video import mp4_writer, read_comment
from shared.monitor import Monitor

KEYS = (*FINISHING, "fps")  # `fps` is the rate of a folder of frames
_ROUNDING = 0.001  # of a frame
_BATCH_MARKS = ("mark", "weights")  # a batch would count the finished copy as a second video of its job


@dataclass(frozen=True)
class FileTask:
    """A video whose finishing is checked and planned."""

    video: Path
    job: Job  # the options, laid over the job in the video's record if it has one
    record: dict[str, Any] | None
    finishing: Finishing
    keeps_picture: bool  # as it is encoded, since only the sound or the record changes
    notices: list[str]
    output_folder: Path

    def planned(self) -> Result:
        """The result of a dry run."""
        notices = [*self.notices, *filter(None, [self.finishing.download_notice()])]
        return Result("planned", self.job, notices=notices, plan=self.describe())

    def describe(self) -> str:
        lines = self.finishing.describe()
        if not self.finishing.changes_picture:
            how = "copied as it is" if self.keeps_picture else "encoded again"
            lines.insert(0, f"Picture: {self.finishing.source}, {how}")
        return "\n".join(lines)


def finish(video: str | os.PathLike[str], **options: Any) -> Result:
    """Saves a finished copy of a video, under the saved settings. Raises `UserError` if that cannot be done.

    The options are the job keys output_fps, interpolator, output_size, upscaler, audio and metadata.
    """
    settings = load_settings()
    task = prepare_file(
        user_path(unquoted(os.fspath(video))), checked_options(options), settings, read_machine(settings)
    )
    return run_file(task, Monitor())


def checked_options(options: dict[str, Any]) -> Job:
    """The options of `finish` as a job, with absolute paths."""
    job = Job.parse(options)
    given = job.given()
    if other := next((key for key in given if key not in KEYS), None):
        raise UserError(f"{other} cannot be applied to a video that exists. Use only {', '.join(FINISHING)}.")
    for method, goal in (("interpolator", "output_fps"), ("upscaler", "output_size")):
        if method in given and goal not in given:
            raise UserError(f"{method} needs {goal}, which says what to deliver. Add that, or remove {method}.")
    if not given:
        raise UserError("There is nothing to do. Give output_fps, output_size, audio or metadata.")
    return job.with_media(user_path)


def prepare_file(video: Path, options: Job, settings: Settings, machine: Machine) -> FileTask:
    """Checks and plans one video's finishing. It loads no weights."""
    if not exists(video):
        raise UserError(f'"{video}" does not exist. Check the path.')
    options = with_found_weights(options, settings)
    record, recorded, notices = _read_record(video)
    source = _footage(video, options, recorded)
    if options.fps and options.fps != source.fps:
        notices.append(f"fps has no effect: only a folder of frames lacks a rate, and this is {source}.")

    size = sides_of(options.output_size) if options.output_size else source.size
    fps = exact_rate(options.output_fps) if options.output_fps else source.fps
    keeps_picture = (size, fps) == (source.size, source.fps) and can_remux(video)
    if not options.output_size and not keeps_picture and (size[0] % 2 or size[1] % 2):
        size = max(size[0] - size[0] % 2, 2), max(size[1] - size[1] % 2, 2)
        notices.append(f"The size becomes {size[0]}x{size[1]}, because an mp4 needs even sides.")
    sound, sound_notices = resolve_sound(options.audio, video_sound(str(video), source.fps), "mp4", keeps_own=True)
    finishing = plan_finishing(options, source, size, fps, sound, machine, settings)

    job = _updated(recorded, options) if recorded else options
    notices += [*sound_notices, *finishing.notices]
    return FileTask(video, job, record, finishing, keeps_picture, notices, user_path(settings.output_dir))


def run_file(task: FileTask, monitor: Monitor) -> Result:
    """Finishes a video, and saves the result under a free name."""
    for notice in task.notices:
        monitor.notice(notice)
    with monitor.timed("total"):
        clear_leftovers()
        check_writable(task.output_folder)
        task = replace(task, finishing=with_weights_ready(task.finishing, monitor))
        name = safe_name(f"{task.video.name if task.video.is_dir() else task.video.stem}_finished")
        output = save(partial(_write, task, monitor), task.output_folder, name, ".mp4")
    return Result(
        "done",
        task.job,
        output=output,
        notices=monitor.notices,
        seconds=monitor.seconds,
        peak_vram=peak_vram(task.finishing),
        plan=task.describe(),
    )


def _write(task: FileTask, monitor: Monitor, path: Path) -> None:
    plan = task.finishing
    if task.keeps_picture:
        with monitor.timed(STAGE):
            remux(task.video, path, plan.source.frames / plan.source.fps, _comment(task), plan.sound)
        return
    with (
        finisher(plan, monitor) as tools,
        closing(VideoReader(task.video, float(plan.source.fps), plan.source.size).frames()) as frames,
        mp4_writer(path, plan.size, plan.fps, _comment(task), plan.sound) as write,
    ):
        tools.write_all(tools.finish(frames, _recorded_cuts(task)), write)


def _read_record(video: Path) -> tuple[dict[str, Any] | None, Job | None, list[str]]:
    """Our record in the video, its job, and a notice if it has one that cannot be read."""
    if not (record := read_record(video)):
        return None, None, []
    try:
        return record, recorded_job(record), []
    except UserError as error:
        return None, None, [f"The video's record is not updated. {error}"]


def _footage(video: Path, options: Job, recorded: Job | None) -> Footage:
    """The video's own size, rate and length."""
    source = open_source(video)
    if not isinstance(source, Images):
        fps = own_rate(source.timeline(1))
    elif not video.is_dir():
        raise UserError(f'"{video}" is a single image. Give a video, or a folder of its frames.')
    elif stated := options.fps or (recorded and (recorded.output_fps or recorded.fps)):
        fps = exact_rate(stated)
    else:
        raise UserError(f'"{video}" is a folder of frames, which states no rate. Give it as fps, like --fps 16.')
    return Footage(media_size(video), fps, VideoReader(video, float(fps)).count)


def _updated(recorded: Job, options: Job) -> Job:
    """The job that would make the finished video in one go. A video that was published without paths stays so."""
    changes = {key: value for key in FINISHING if (value := getattr(options, key)) is not None}
    if changes.get("audio") == "source":  # here it means the video's own, whatever that was made from
        del changes["audio"]
    return recorded.model_copy(update=changes | {"format": "mp4"})


def _recorded_cuts(task: FileTask) -> set[int]:
    """The frames at which, by the video's record, a new shot starts."""
    times = (task.record or {}).get("cuts", ())
    fps = task.finishing.source.fps
    with suppress(TypeError, ValueError, ArithmeticError):  # the record has been edited
        return {math.ceil(time * fps - _ROUNDING) for time in times}
    return set()


def _comment(task: FileTask) -> str:
    """Our record brought up to date, or else the comment that the video had, where `metadata` allows it."""
    if task.record:
        extras = {key: value for key, value in task.record.items() if key not in ("job", *_BATCH_MARKS)}
        earlier = extras.get("finishing")
        if methods := task.finishing.methods:
            extras["finishing"] = (earlier if isinstance(earlier, dict) else {}) | methods
        return record_text(task.job, extras)
    if task.job.metadata in (None, "full"):
        with suppress(OSError, ValueError, av.FFmpegError):
            return read_comment(task.video)
    return ""
