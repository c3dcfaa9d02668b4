"""A job's images and videos: whether its model takes them, whether they can be read, and what they imply."""

from dataclasses import dataclass
from math import isqrt, sqrt
from pathlib import Path
from typing import Any

from reelwright.catalogue.definition import read_definitions
from reelwright.catalogue.model import Model
from reelwright.job.options import INPUTS, ResolvedJob
from reelwright.job.shots import SHOT_BEFORE
from reelwright.job.values import MAX_SIDE
from shared.errors import UserError
from shared.memo import remembered

_STILLS = ("image", "end_image", "reference_images")
# The inputs that can set a video's shape, and its length. The first that the job gives decides.
SETS_SIZE = ("continue_from", "image", "video", "control_video", "end_image")
SETS_LENGTH = ("video", "control_video", "driving_video")
ASPECT_TOLERANCE = 0.05


@dataclass(frozen=True)
class Input:
    """What is known of one input file."""

    path: str
    size: tuple[int, int]
    frames: int = 1  # at the job's frame rate
    is_animation: bool = False  # although it is given as an image
    rate: float = 0  # its own pictures a second


def check_inputs(job: ResolvedJob, model: Model) -> None:
    """Raises `UserError` if the job gives an image or video that the model cannot take, or lacks one that it needs."""
    traits = model.spec.traits
    for key in INPUTS:
        if getattr(job, key) and key not in traits.inputs:
            others = [id for id, other in read_definitions().items() if key in other.inputs and other.may_be_suggested]
            raise UserError(f"{model.id} takes no {key}. Remove it, or choose one of: {', '.join(others)}.")
    if "driving_video" in traits.inputs and not job.driving_video:
        raise UserError(f"{model.id} needs a video whose movement the character follows. Give driving_video.")
    if traits.needs_first_frame and not (job.image or job.continue_from):
        raise UserError(f"{model.id} needs an image to start from. Give image, or a video as continue_from.")
    if traits.needs_last_frame and not job.end_image:
        raise UserError(f"{model.id} needs an image to end on. Give end_image.")
    if job.image and job.continue_from and not job.svi:  # with SVI, the image is then only the anchor
        raise UserError("image and continue_from both say how the video starts. Remove one.")
    if job.control_mask and not job.control_video:
        raise UserError("control_mask marks parts of a control_video, and there is none. Give one, or remove the mask.")


def implied_by_inputs(
    job: ResolvedJob, asked: dict[str, Any], model: Model, is_later_shot: bool
) -> tuple[dict[str, Any], list[str]]:
    """The size and length that follow from the media, where the job left them open. Also returns notices."""
    given = [key for key in INPUTS if getattr(job, key) and getattr(job, key) != SHOT_BEFORE]
    inputs = {key: [examine(key, path, job.fps) for path in _paths(job, key)] for key in given}
    changes: dict[str, Any] = {}
    notices = [
        f'{key}: "{Path(file.path).name}" is an animation. Only its first frame is used.'
        for key in given
        for file in inputs[key]
        if file.is_animation
    ]

    if key := next((key for key in SETS_SIZE if key in inputs), None):
        width, height = inputs[key][0].size
        if "size" not in asked:
            usual = job.width, job.height
            if key == "continue_from" and width * height < job.width * job.height:
                usual = width, height  # a small clip is continued at its own size
            changes["size"] = _size_in_shape((width, height), usual, model)
            notices.append(f"size is {changes['size']}, after the shape of {key} ({width}x{height}).")
        elif aspect_error((width, height), (job.width, job.height)) > ASPECT_TOLERANCE:
            advice = "All shots have one size." if is_later_shot else "Leave size out to follow it."
            notices.append(f"{key} is {width}x{height}, another shape than {job.size}. {advice}")

    if key := next((key for key in SETS_LENGTH if key in inputs), None):
        length = inputs[key][0].frames
        usable = model.definition.frame_counts.at_most(length)
        if usable < job.frames and (key != "control_video" or "frames" not in asked):
            changes["frames"] = usable
            notices.append(f"frames is {usable}, because {key} has {length} at {job.fps} frames a second.")
        elif usable > job.frames and "frames" not in asked:
            notices.append(
                f"Only the first {job.frames} of the {length} frames of {key} are used. Set frames for more, or "
                "seconds to source for all."
            )
    return changes, notices


def _size_in_shape(shape: tuple[int, int], usual: tuple[int, int], model: Model) -> str:
    """The size of that shape which the model makes in place of the `usual` one."""
    area, multiple = usual[0] * usual[1], model.definition.size_multiple
    if not model.spec.traits.keeps_short_side:
        return shaped_like(*shape, area, multiple)
    scale = min(min(usual) / min(shape), sqrt(area / (shape[0] * shape[1])), MAX_SIDE / max(shape))
    return "x".join(str(max(round(side * scale / multiple), 1) * multiple) for side in shape)


def aspect_error(size: tuple[int, int], other: tuple[int, int]) -> float:
    """How far two shapes differ, as a share of the second one's aspect ratio."""
    return abs(size[0] * other[1] / (size[1] * other[0]) - 1)


def _paths(job: ResolvedJob, key: str) -> tuple[str, ...]:
    value = getattr(job, key)
    return (value,) if isinstance(value, str) else value


@remembered
def examine(key: str, path: str, fps: int) -> Input:
    """Measures a file that is given for a key. This also shows that it can be read, and is within the limits."""
    from shared.media import inputs  # PyAV and NumPy would slow every other dry run
    from shared.media.rate import own_rate

    try:
        if key in _STILLS:
            return Input(path, inputs.load_image(path).size, is_animation=inputs.is_animation(path))
        reader = inputs.VideoReader(path, fps)
        rate = float(own_rate(reader.timeline)) if len(reader.timeline.starts) > 1 else fps
        return Input(path, inputs.media_size(path), reader.count, rate=rate)
    except UserError as error:
        raise UserError(f"{key}: {error}") from error


def shaped_like(width: int, height: int, area: int, multiple: int) -> str:
    """A size with this aspect ratio and about this area. Each side is rounded down, as in Wan's own code."""
    sides = isqrt(area * width // height), isqrt(area * height // width)
    return "x".join(str(max(min(side, MAX_SIDE) // multiple, 1) * multiple) for side in sides)
