"""A job's images and videos: whether its model takes them, whether they can be read, and what they imply."""

from math import isqrt
from typing import Any

from reelwright.catalogue.definition import read_definitions
from reelwright.catalogue.model import Model
from reelwright.job.options import INPUTS, MAX_SIDE, ResolvedJob
from shared.errors import UserError
from shared.memo import remembered

_STILLS = ("image", "end_image", "reference_images")
# The inputs that can set a video's shape, and its length. The first that the job gives decides.
_SETS_SIZE = ("image", "continue_from", "video", "control_video", "end_image")
_SETS_LENGTH = ("video", "control_video")
_ASPECT_TOLERANCE = 0.05


def check_inputs(job: ResolvedJob, model: Model) -> None:
    """Raises `UserError` if the job gives an image or video that the model cannot take, or lacks one that it needs."""
    traits = model.spec.traits
    for key in INPUTS:
        if getattr(job, key) and key not in traits.inputs:
            # Do not suggest the demo model. It is the only one with a vocabulary.
            others = [id for id, other in read_definitions().items() if key in other.inputs and not other.vocabulary]
            raise UserError(f"{model.id} takes no {key}. Remove it, or choose one of: {', '.join(others)}.")
    if traits.needs_first_frame and not (job.image or job.continue_from):
        raise UserError(f"{model.id} needs an image to start from. Give image, or a video as continue_from.")
    if traits.needs_last_frame and not job.end_image:
        raise UserError(f"{model.id} needs an image to end on. Give end_image.")
    if job.image and job.continue_from:
        raise UserError("image and continue_from both say how the video starts. Remove one.")
    if job.control_mask and not job.control_video:
        raise UserError("control_mask marks parts of a control_video, and there is none. Give one, or remove the mask.")


def implied_by_inputs(job: ResolvedJob, asked: dict[str, Any], model: Model) -> tuple[dict[str, Any], list[str]]:
    """The size and length that follow from the media, where the job left them open. Also returns notices."""
    sizes = {key: _sizes(key, getattr(job, key)) for key in INPUTS if getattr(job, key)}
    changes: dict[str, Any] = {}
    notices = []

    if key := next((key for key in _SETS_SIZE if key in sizes), None):
        width, height = sizes[key][0]
        aspect_error = abs(width * job.height / (height * job.width) - 1)
        if "size" not in asked:
            area = job.width * job.height
            if key == "continue_from":
                area = min(area, width * height)  # a small clip is continued at its own size
            changes["size"] = _shaped_like(width, height, area, model.definition.size_multiple)
            notices.append(f"size is {changes['size']}, after the shape of {key} ({width}x{height}).")
        elif aspect_error > _ASPECT_TOLERANCE:
            notices.append(f"{key} is {width}x{height}, another shape than {job.size}. Leave size out to follow it.")

    if key := next((key for key in _SETS_LENGTH if key in sizes), None):
        from shared.media.inputs import count_frames

        length = count_frames(getattr(job, key), job.fps)
        multiple = model.definition.frame_multiple
        usable = (length - 1) // multiple * multiple + 1
        if usable < job.frames and (key == "video" or "frames" not in asked):
            changes["frames"] = usable
            notices.append(f"frames is {usable}, because {key} has {length} at {job.fps} frames a second.")
        elif usable > job.frames and "frames" not in asked:
            notices.append(
                f"Only the first {job.frames} of the {length} frames of {key} are used. Set frames for more."
            )
    return changes, notices


@remembered
def _sizes(key: str, value: str | tuple[str, ...]) -> list[tuple[int, int]]:
    """The width and height of each file given for a key. Reading them also shows that they can be read."""
    from shared.media.inputs import load_image, media_size  # PyAV and NumPy would slow every other dry run

    try:
        paths = [value] if isinstance(value, str) else value
        return [load_image(path).size if key in _STILLS else media_size(path) for path in paths]
    except UserError as error:
        raise UserError(f"{key}: {error}") from error


def _shaped_like(width: int, height: int, area: int, multiple: int) -> str:
    """A size with this aspect ratio and about this area. Each side is rounded down, as in Wan's own code."""
    sides = isqrt(area * width // height), isqrt(area * height // width)
    return "x".join(str(max(min(side, MAX_SIDE) // multiple, 1) * multiple) for side in sides)
