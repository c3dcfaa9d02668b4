"""What an Animate 2 job needs, and the sizes that follow from its image and its driving video.

As in the official code, `size` gives an area. The image and the driving video each keep their own shape at that area,
with sides rounded down and black bars to fill the rest. The image's bars are cut from the result.
"""

from reelwright.catalogue.model import Model
from reelwright.job.options import ResolvedJob
from reelwright.job.shots import SHOT_BEFORE
from reelwright.job.values import MAX_SIDE, sides_of
from reelwright.resolve.media import examine, shaped_like
from shared.attention.modes import SPARSE
from shared.errors import UserError
from shared.media.letterbox import Size, fitted_size

SIZE_MULTIPLE = 16
_USUAL_AREAS = 640 * 800, 1280 * 720, 832 * 480


def check_driving(job: ResolvedJob, model: Model) -> None:
    """Raises `UserError` if the model takes a driving video, and the job asks for what cannot go with one."""
    if "driving_video" not in model.spec.traits.inputs:
        return
    if job.continue_from == SHOT_BEFORE:
        raise UserError(f"{model.id} cannot continue the shot before. Give this shot cut: true.")
    if not job.image:
        raise UserError(f"{model.id} needs a picture of the character. Give image.")
    if job.attention in SPARSE:
        raise UserError(f'Attention "{job.attention}" cannot attend to a driving video. Use "auto".')


def with_image_shape(job: ResolvedJob, multiple: int) -> tuple[ResolvedJob, list[str]]:
    """The job at its own area in the image's shape, with sides that are multiples of `multiple`. Also returns notices.

    A size that could be such a result stays as it is. Otherwise it would shrink each time that a record is run again.
    """
    width, height = image = _image_size(job)
    sides = job.width, job.height
    is_rounded = all(side % multiple == 0 for side in sides)
    is_near = job.width / (job.height + multiple) < width / height < (job.width + multiple) / job.height
    is_clamped = min(sides) == multiple or max(sides) > MAX_SIDE - multiple
    if is_rounded and (is_near or is_clamped):
        return job, []
    size = shaped_like(*image, job.width * job.height, multiple)
    notice = f"size {job.size} became {size}: that area in the shape of image ({width}x{height})."
    return job.model_copy(update={"size": size}), [notice]


def without_bars(job: ResolvedJob) -> tuple[ResolvedJob, list[str]]:
    """The job with an `output_size` that cuts the image's bars, unless it has one already. Also returns notices."""
    frame = job.width, job.height
    content = fitted_size(_image_size(job), frame)
    if content == frame:
        return job, []
    if not job.output_size:
        size = "x".join(str(max(side - side % 2, 2)) for side in content)  # an mp4 needs even sides
        notice = f"output_size is {size}, which cuts the black bars that fit the image to {job.size}."
        return job.model_copy(update={"output_size": size}), [notice]
    kept = fitted_size(job.delivered_size, frame)  # by the centre crop
    if kept[0] > content[0] + 1 or kept[1] > content[1] + 1:
        return job, [f"output_size {job.output_size} has not quite the image's shape, so thin black bars remain."]
    return job, []


def requested_area(job: ResolvedJob) -> int:
    """The area from which the job's size was rounded down.

    A video's record holds only the size, and must give the same clip again. So the area is found from the size: it is a
    usual one that leads to it, or else the size's own.
    """
    usual = (area for area in _USUAL_AREAS if shaped_like(*_image_size(job), area, SIZE_MULTIPLE) == job.size)
    return next(usual, job.width * job.height)


def driving_size(job: ResolvedJob, video: Size) -> Size:
    """The size at which the model sees a driving video."""
    return sides_of(shaped_like(*video, requested_area(job), SIZE_MULTIPLE))


def _image_size(job: ResolvedJob) -> Size:
    return examine("image", str(job.image), job.fps).size
