"""Checks the keys that prepare VACE's inputs: `control`, the mask's options and `remove_background`."""

from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path

from reelwright.catalogue.control_weights import extractor_downloads, extractors_of
from reelwright.job.options import PREPARES, ResolvedJob
from reelwright.job.settings import CardSettings, Settings
from reelwright.resolve.media import examine
from shared.errors import UserError, how_to_install
from shared.files import is_file
from shared.weights.hub import HubSource


def with_control_checked(job: ResolvedJob, settings: Settings) -> ResolvedJob:
    """The job without the keys that have no input to prepare. Raises `UserError` if one of the others cannot act."""
    idle = [key for key, prepared in PREPARES.items() if not getattr(job, prepared)]
    if job.remove_background == "all-but-first" and not job.cut_out_references:
        idle.append("remove_background")
    job = job.model_copy(update=dict.fromkeys(idle))
    if job.control == "inpaint" and not job.control_mask:
        raise UserError('control "inpaint" blanks the part that a mask marks, and there is none. Give control_mask.')
    is_for_this_machine = not isinstance(settings, CardSettings)
    for key, extractors in extractors_of(job).items():
        if is_for_this_machine and any(each.needs_onnxruntime for each in extractors) and not has_onnxruntime():
            raise UserError(
                f'{key} "{getattr(job, key)}" needs the package onnxruntime. {how_to_install("onnxruntime")}, or set '
                f"{key} to none and give {PREPARES[key]} prepared by another program."
            )
    return job


def mask_notice(job: ResolvedJob) -> str | None:
    """Says so if the mask is one picture that marks no part, as one does that was painted white on transparent."""
    path = job.control_mask
    if not path or not is_file(path) or examine("control_mask", path, job.fps).frames > 1:
        return None
    from shared.control.pixels import MASK_THRESHOLD  # NumPy and PyAV would slow every other dry run
    from shared.media.inputs import load_video

    [mask] = load_video(path, job.fps, (job.width, job.height), limit=1)
    is_white = mask[..., 0] > MASK_THRESHOLD
    if is_white.any() and not is_white.all():
        return None
    return (
        f'control_mask: "{Path(path).name}" is all {"white" if is_white.all() else "black"}, so it marks no part. '
        "Paint it in white on black: what is transparent counts as white."
    )


def has_onnxruntime() -> bool:
    return find_spec("onnxruntime") is not None


def downloads_of_shots(shots: Iterable[ResolvedJob], settings: Settings) -> tuple[HubSource, ...]:
    """The downloads of the networks that prepare these shots' inputs, each once."""
    return tuple(dict.fromkeys(source for shot in shots for source in extractor_downloads(shot, settings)))
