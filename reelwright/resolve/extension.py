"""Extending a video with `keep_source`: what the source's record, size and rate add to the job."""

from collections.abc import Callable
from pathlib import Path, PureWindowsPath
from typing import Any

from reelwright.job.files import asked_for
from reelwright.job.options import Job, ResolvedJob, layered
from reelwright.job.record import read_record, recorded_job
from reelwright.job.shots import requests_of
from reelwright.job.values import MAX_OUTPUT_FPS, MAX_PIXELS, MAX_SIDE, sides_of
from reelwright.resolve.media import ASPECT_TOLERANCE, aspect_error, examine
from shared.attention.modes import WITH_OWN_FILES
from shared.errors import UserError
from shared.files import is_file
from shared.folders import user_path

# The keys of a record that hold with any model, only with its model, and only with its model and LoRAs.
_FOR_ANY_MODEL = ("prompt", "interpolator", "upscaler")
_FOR_ITS_MODEL = ("model", "model_low", "negative_prompt", "fps", "size")
_FOR_ITS_LORAS = (
    *("loras", "steps", "guidance", "guidance_low", "boundary", "shift", "sampler"),
    *("nag_scale", "cfg_zero_star", "cfg_zero_steps", "skip_layers", "skip_span", "overlap", "colour_match", "svi"),
)
_SAME_SHAPE = 0.01  # a larger difference would show as a zoom at the join
_SAME_RATE = 0.01


def with_source_record(job: Job, is_there: Callable[[str], bool] = is_file) -> tuple[Job, list[str]]:
    """The job with what it leaves out taken from its kept source's record, and notices. Other jobs stay as they are.

    With SVI, that includes the image that the source kept to, if it `is_there`.
    """
    asked = asked_for(job)
    if not asked.get("keep_source"):
        return job, []
    if "continue_from" not in asked:
        raise UserError("keep_source keeps the video that is continued, and there is none. Give it as continue_from.")
    source = user_path(asked["continue_from"])
    size = examine("continue_from", str(source), 1).size
    try:
        recorded = _ending_of(source)
    except UserError as error:
        return job, [f'The record of "{source.name}" is not used. {error}']

    keys = _keys_that_hold(recorded, asked)
    if "size" in keys and aspect_error(size, sides_of(recorded["size"])) > _SAME_SHAPE:
        keys.remove("size")  # the source has been cropped since
    if "svi" in keys and asked.get("svi", recorded["svi"]) and "image" in recorded and is_there(recorded["image"]):
        keys.append("image")
    supplied = {key: recorded[key] for key in keys if key not in asked}
    merged = layered(supplied, asked)
    # A preset's `guidance_low` is repeated, or a `guidance` from the record would clear it.
    added = {key: merged[key] for key in (*supplied, "guidance_low") if key in merged}

    notices = []
    if named := [key for key in ("prompt", "model", "loras", "steps") if supplied.get(key)]:
        notices.append(f'keep_source: the record of "{source.name}" supplies {", ".join(named)}.')
    if "loras" not in keys and not _includes(asked.get("loras", []), recorded.get("loras", [])):
        notices.append(
            f'keep_source: the LoRAs and steps of "{source.name}" are not used, because the job names its own model '
            "or LoRAs."
        )
    return Job.parse(job.given() | added), notices


def _keys_that_hold(recorded: dict[str, Any], asked: dict[str, Any]) -> list[str]:
    """The keys of a record that suit what the job asks for."""
    keys = list(_FOR_ANY_MODEL)
    if asked.get("window_prompts"):
        keys.remove("prompt")
    if _has_the_model(asked, recorded):
        keys += _FOR_ITS_MODEL
        if "loras" not in asked:
            keys += _FOR_ITS_LORAS
            if recorded.get("attention") in WITH_OWN_FILES:  # the steps may suit only those files
                keys.append("attention")
    return [key for key in keys if key in recorded]


def delivered_like_source(job: ResolvedJob, is_size_asked: bool) -> tuple[ResolvedJob, list[str]]:
    """The job with the kept source's own size and rate as those to deliver, where it names none, and notices."""
    if not job.keep_source:
        return job, []
    source = examine("continue_from", str(job.continue_from), job.fps)
    width, height = (side - side % 2 for side in source.size)  # H.264 needs even sides
    changes: dict[str, Any] = {}
    notices = []
    if not job.output_size and (width, height) != (job.width, job.height):
        is_wanted = width * height > job.width * job.height or not is_size_asked
        is_possible = 0 < width * height <= MAX_PIXELS and max(width, height) <= MAX_SIDE
        if is_wanted and is_possible and aspect_error(source.size, (job.width, job.height)) <= ASPECT_TOLERANCE:
            changes["output_size"] = f"{width}x{height}"
        else:
            notices.append(f"keep_source: the source is scaled from {width}x{height} to {job.size}.")
    if not job.output_fps and source.rate > job.fps * (1 + _SAME_RATE):
        changes["output_fps"] = float(min(round(source.rate, 2), MAX_OUTPUT_FPS))
    notices += [
        f"{key} is {str(value).removesuffix('.0')}, like the source that is kept." for key, value in changes.items()
    ]
    return job.model_copy(update=changes), notices


def _ending_of(source: Path) -> dict[str, Any]:
    """The options that made the last window of one of our videos. Any other video has none."""
    record = read_record(source)
    if not record or "job" not in record:
        return {}
    requests = requests_of(recorded_job(record))
    last = requests[-1]
    options = last.options | {"loras": [lora.model_dump(mode="json") for layer in last.loras for lora in layer]}
    if image := next(request for request in reversed(requests) if not request.continues).options.get("image"):
        options["image"] = image
    if prompts := options.get("window_prompts"):
        options["prompt"] = prompts[-1]
    return options


def _has_the_model(asked: dict[str, Any], recorded: dict[str, Any]) -> bool:
    """Whether the job names no model, or that of the record. A bare name stands for the file of that name."""
    name, theirs = asked.get("model"), recorded.get("model", "")
    if not name or theirs == str(user_path(name)):
        return True
    return name.lower() in (PureWindowsPath(theirs).name.lower(), PureWindowsPath(theirs).stem.lower())


def _includes(loras: list[dict[str, Any]], others: list[dict[str, Any]]) -> bool:
    """Whether `loras` names every file of `others`."""
    return {Path(lora["path"]).stem for lora in others} <= {Path(lora["path"]).stem for lora in loras}
