"""Shows what VACE will be given, before the job is run."""

import secrets
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from reelwright.control.stage import frames_of, kept_parts, with_control_ready
from reelwright.job.options import ResolvedJob
from reelwright.job.settings import Settings
from reelwright.task import Task
from shared.errors import UserError
from shared.media.inputs import load_image
from shared.media.video import write_mp4
from shared.monitor import Monitor

_DARKENING = 3  # the parts that a mask keeps are shown this many times darker
_REFERENCE_SIZE = (768, 768)


@dataclass(frozen=True)
class Preview:
    """The files that show a job's prepared inputs."""

    video: Path | None  # the control video's first window, dark where the mask keeps the picture
    references: tuple[Path, ...]
    notices: list[str]


def preview_control(task: Task, settings: Settings, folder: Path, monitor: Monitor | None = None) -> Preview:
    """Prepares the inputs of the task's first shot that has any, and writes them into `folder` for a browser.

    It runs on the CPU, since a job may be using the card. A job of one window then finds its inputs in the store.
    """
    monitor = monitor or Monitor()
    shots = (shot.job for shot in task.storyboard.shots)
    job = next((job for job in shots if job.control_video or job.reference_images), None)
    if job is None:
        raise UserError("There is nothing to preview. Give a control_video or reference_images.")
    job = with_control_ready(job.model_copy(update={"frames": min(job.frames, job.window)}), settings, "cpu", monitor)

    name = secrets.token_hex(8)  # a browser would show its cached copy of a file whose name it has seen
    try:
        folder.mkdir(parents=True, exist_ok=True)
        video = _write_video(job, folder / f"control-{name}.mp4") if job.control_video else None
        references = tuple(
            _write_reference(path, folder / f"reference-{name}-{number}.png")
            for number, path in enumerate(job.reference_images, start=1)
        )
    except OSError as error:
        raise UserError(f'The preview cannot be saved in "{folder}" ({error.strerror}). Make room there.') from error
    return Preview(video, references, monitor.notices)


def _write_video(job: ResolvedJob, file: Path) -> Path:
    with closing(frames_of(str(job.control_video), job)) as frames, closing(kept_parts(job)) as kept:
        shown = (np.where(is_kept, frame // _DARKENING, frame) for frame, is_kept in zip(frames, kept, strict=False))
        write_mp4(file, shown, (job.width, job.height), job.fps, comment="")
    return file


def _write_reference(path: str, file: Path) -> Path:
    picture = load_image(path)
    picture.thumbnail(_REFERENCE_SIZE)
    picture.save(file)
    return file
