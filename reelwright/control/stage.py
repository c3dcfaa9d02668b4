"""Turns a job that asks for extraction into a plain one, whose inputs are ready as VACE takes them.

Frames stream from the user's files into the store one at a time, so memory does not grow with a video's length.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice, repeat
from pathlib import Path
from typing import TypeVar

import numpy as np

from reelwright.catalogue.control_weights import BACKGROUND, BY_CONTROL
from reelwright.control.networks import drawing, fetched
from reelwright.control.store import Frames, frame_files, stored, trim
from reelwright.job.options import PREPARES, ResolvedJob
from reelwright.job.settings import Settings
from reelwright.job.values import NONE
from shared.control.background import INPUT_SIZE, without_background
from shared.control.onnx_network import OnnxNetwork
from shared.control.pixels import MASK_THRESHOLD, as_rgb, grown
from shared.errors import UserError
from shared.files import digest, stamp
from shared.media.inputs import VideoReader, count_frames, load_image
from shared.monitor import Monitor

T = TypeVar("T")

STAGE = "control"  # in progress reports, and in a result's seconds


def with_control_ready(
    job: ResolvedJob, settings: Settings, device: str, monitor: Monitor, make_room: Callable[[], None] = lambda: None
) -> ResolvedJob:
    """The job with its control video, mask and references replaced by prepared ones, where its keys ask for that.

    `make_room` is called before a network goes on a card.
    """
    changes_mask = job.invert_mask or job.grow_mask
    extracts = job.control not in (None, NONE)
    if not (changes_mask or extracts or job.cut_out_references):
        return job
    stage = _Stage(settings, device, monitor, make_room)
    with monitor.timed(STAGE):
        if job.cut_out_references:
            job = job.model_copy(update={"reference_images": stage.references(job)})
        if changes_mask:
            job = job.model_copy(update={"control_mask": str(stage.mask(job))})
        if extracts:
            job = job.model_copy(update={"control_video": str(stage.control_video(job))})
    videos = [Path(path) for path in (job.control_video, job.control_mask) if path]
    trim([*videos, *(Path(path).parent for path in job.reference_images)])
    return job.model_copy(update=dict.fromkeys(PREPARES))


def frames_of(path: str, job: ResolvedJob) -> Frames:
    """Those frames of a video that the job uses, at its size and rate."""
    with closing(VideoReader(path, job.fps, (job.width, job.height)).frames()) as frames:
        yield from islice(frames, job.frames)


def kept_parts(job: ResolvedJob) -> Frames:
    """For each frame, without end, [height, width, 1]: true where the mask keeps the picture. The last is held."""
    is_kept = np.zeros((job.height, job.width, 1), bool)
    if job.control_mask:
        with closing(frames_of(job.control_mask, job)) as masks:
            for mask in masks:
                is_kept = mask[..., :1] <= MASK_THRESHOLD
                yield is_kept
    yield from repeat(is_kept)


@dataclass(frozen=True)
class _Stage:
    """Prepares each kind of input, or finds it in the store."""

    settings: Settings
    device: str
    monitor: Monitor
    make_room: Callable[[], None]

    def references(self, job: ResolvedJob) -> tuple[str, ...]:
        """The reference images, with those that are to lose their background replaced."""
        [file] = fetched([BACKGROUND], self.settings, self.monitor)
        network = cache(lambda: OnnxNetwork(file, "cpu", INPUT_SIZE))  # a few images are not worth emptying the card

        def cut_out(path: str) -> Frames:
            picture = without_background(load_image(path), network())
            if picture is None:
                raise UserError(
                    f'remove_background: no subject was found in "{Path(path).name}". If it shows the scene, put it '
                    "first and set remove_background to all-but-first."
                )
            yield np.asarray(picture)

        paths = list(job.reference_images)
        for index in self._counted(job.cut_out_references, len(job.cut_out_references)):
            folder = stored((_contents(paths[index]), stamp(file)), 1, partial(cut_out, paths[index]))
            paths[index] = str(frame_files(folder)[0])
        return tuple(paths)

    def mask(self, job: ResolvedJob) -> Path:
        """The mask, first inverted and then grown."""
        path = str(job.control_mask)
        count = min(count_frames(path, job.fps), job.frames)

        def changed() -> Frames:
            with closing(frames_of(path, job)) as masks:
                for mask in self._counted(masks, count):
                    white = 255 - mask[..., 0] if job.invert_mask else mask[..., 0]
                    yield as_rgb(255 * grown(white > MASK_THRESHOLD, job.grow_mask) if job.grow_mask else white)

        return stored((_contents(path), job.size, job.fps, bool(job.invert_mask), job.grow_mask or 0), count, changed)

    def control_video(self, job: ResolvedJob) -> Path:
        """The drawing of the footage. Where a mask keeps the picture, the footage itself stays."""
        path, control = str(job.control_video), str(job.control)
        count = min(count_frames(path, job.fps), job.frames)
        files = fetched(BY_CONTROL.get(control, ()), self.settings, self.monitor)

        def drawn() -> Frames:
            empty = 0
            with (
                drawing(control, files, self.device, self.make_room) as draw,
                closing(frames_of(path, job)) as footage,
                closing(kept_parts(job)) as kept,
            ):
                for frame, is_kept in zip(self._counted(footage, count), kept, strict=False):
                    picture = draw(frame)
                    empty += not picture.any()
                    yield np.where(is_kept, frame, picture)
            if control == "pose":
                self._check_people(Path(path).name, empty, count)

        mask = job.control_mask and _contents(job.control_mask)
        return stored((_contents(path), job.size, job.fps, mask, control, list(map(stamp, files))), count, drawn)

    def _check_people(self, name: str, empty: int, count: int) -> None:
        """Refuses a video in which nobody was found, and tells of frames without anybody."""
        if empty == count:
            raise UserError(
                f'control: no person was found in "{name}". If it shows skeletons already, set control to none. If it '
                "shows an animal or a thing, use depth or edges."
            )
        if empty:
            self.monitor.notice(f'control: no person was found in {empty} of the {count} frames of "{name}".')

    def _counted(self, items: Iterable[T], total: int) -> Iterator[T]:
        """The items, with a report of progress after each, at which the job can be cancelled."""
        self.monitor.progress(STAGE, 0, total)
        for done, item in enumerate(items, start=1):
            yield item
            self.monitor.progress(STAGE, done, total)


def _contents(path: str) -> str:
    """Inputs count by their contents, since the page and the queue each work on a copy."""
    try:
        return digest(Path(path))
    except OSError as error:
        raise UserError(f'"{path}" cannot be read ({error.strerror}). Put it back, and run again.') from error
