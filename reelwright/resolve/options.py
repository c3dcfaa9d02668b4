"""Fills in the options that a job leaves open, and checks them against its model."""

import re
import secrets
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from reelwright.catalogue.definition import Definition
from reelwright.catalogue.licence import terms_of
from reelwright.catalogue.model import DEMO, STANDARD, Model, default_model
from reelwright.job.files import asked_for
from reelwright.job.options import EXPANDED, Job, ResolvedJob, layered
from reelwright.job.settings import Settings
from reelwright.job.shots import SHOT_BEFORE, Request, first_kept, requests_of, unpacked
from reelwright.job.values import DRAWN_SEED, MAX_FRAMES, MAX_LORAS, MAX_PIXELS, MAX_SIDE, MAX_WINDOW
from reelwright.job.wildcards import first_wildcard, with_wildcards_drawn
from reelwright.resolve.control import downloads_of_shots, mask_notice, with_control_checked
from reelwright.resolve.driving import check_driving, with_image_shape, without_bars
from reelwright.resolve.extension import delivered_like_source, with_source_record
from reelwright.resolve.few_steps import few_step_notices
from reelwright.resolve.length import frames_for
from reelwright.resolve.limits import check_length, check_options
from reelwright.resolve.loras import resolve_loras
from reelwright.resolve.media import check_inputs, implied_by_inputs
from reelwright.resolve.shot_list import Resolved, resolve_shots
from reelwright.resolve.svi import check_svi, with_svi
from shared.attention.modes import TRAINED
from shared.errors import UserError
from shared.files import is_dir
from shared.folders import user_path

COMMON_DEFAULTS = {
    "negative_prompt": "",
    "sampler": "unipc",
    "attention": "auto",
    "precision": "auto",
    "quality": "fast",
    "format": "mp4",
}
DEFAULT_STRENGTH = 0.7
_FRAME_LIMITS = {"frames": MAX_FRAMES, "window": MAX_WINDOW, "overlap": MAX_WINDOW}
_NOT_FROM_A_DEFINITION = ("model", "model_low", "preset", "prompt", "shots", "keep_source", *EXPANDED)


def resolve(
    job: Job, settings: Settings, device: str, find_model: Callable[[str, Settings, str | None], Model]
) -> tuple[ResolvedJob, Model, list[str]]:
    """Returns the job with every option filled in, its model, and notices for the user.

    Options come from the model's definition, the saved settings, the presets and the job. A later one wins.
    """
    if not isinstance(job, Job):
        raise UserError(f'Expected a Job, not a {type(job).__name__}. Write Job(prompt="..."), or Job(**options).')
    completed, record_notices = with_source_record(job)
    try:
        resolved, model, notices = _resolve_job(completed, settings, device, find_model)
    except UserError as error:
        if not record_notices:
            raise
        raise UserError(" ".join([str(error), *record_notices])) from error  # it may be about what the record named
    resolved, delivery_notices = delivered_like_source(resolved, "size" in asked_for(job))
    return resolved, model, [*record_notices, *notices, *delivery_notices]


def _resolve_job(
    job: Job, settings: Settings, device: str, find_model: Callable[[str, Settings, str | None], Model]
) -> tuple[ResolvedJob, Model, list[str]]:
    """Finds the job's model, draws its seed if need be, and resolves it or its shots."""
    asked = asked_for(job)
    if asked.get("repeat", 1) > 1:
        raise UserError(
            f"repeat asks for {asked['repeat']} videos, but this makes one. Run it once for each seed, or in a batch."
        )
    requests = _requests_with_prompts(job)
    model = find_model(asked.get("model") or default_model(device), settings, asked.get("model_low"))
    model.require_licence()
    model = with_svi(model, asked)
    seed = asked.get("seed", model.definition.defaults.seed)
    if seed in (None, DRAWN_SEED):
        seed = secrets.randbelow(2**32)
    if asked.get("wildcards"):
        requests = _requests_with_prompts(with_wildcards_drawn(job, seed))

    resolve_request = partial(_resolve_request, model, settings, bool(job.size))
    if asked.get("shots"):
        resolved, hub_loras, own_notices = resolve_shots(requests, seed, model, resolve_request)
    else:
        resolved, hub_loras, own_notices = resolve_request(requests[0], {"seed": seed})

    licence = model.spec.traits.licence
    notices = [
        terms_of(licence) if licence else None,
        None if "model" in asked else _default_model_notice(model),
        model.definition.notice,
        _undrawn_notice(asked),
        *model.notices,
        *_definition_notices(asked, model, settings),
        *_folder_notices(settings),
        *own_notices,
    ]
    accepts_quantised = resolved.precision in ("auto", "fp8", "int8") and resolved.quality != "exact"
    model = replace(model, attention=resolved.attention, accepts_quantised=accepts_quantised, loras=hub_loras)
    shots = [take.job for take in unpacked(resolved, model.definition.frame_counts)]
    model = replace(model, extractors=downloads_of_shots(shots, settings))
    return resolved, model, [notice for notice in notices if notice]


def _requests_with_prompts(job: Job) -> list[Request]:
    """What each of the job's shots asks for. Raises `UserError` if one has no prompt."""
    requests = requests_of(job)
    for request in requests:
        if not (request.options.get("prompt") or request.options.get("window_prompts")):
            who = f"Shot {request.number}" if request.number else "The job"
            raise UserError(f"{who} has no prompt. Say what the video should show.")
    return requests


def _resolve_request(
    model: Model, settings: Settings, has_own_size: bool, request: Request, fixed: dict[str, Any]
) -> Resolved:
    """Resolves one shot, or a job without shots. The options in `fixed` override those of the request.

    `has_own_size` says that the job gives a size itself, and not only through a preset.
    """
    definition = model.definition
    asked = request.options | fixed
    if not asked.get("prompt"):
        asked["prompt"] = asked["window_prompts"][0]
    values = _with_defaults(asked, model, settings)
    seconds = values.pop("seconds", None)
    wanted = ResolvedJob.parse({"frames": 1} | values | {"loras": ()}).with_media(user_path)
    if request.continues:
        wanted = wanted.model_copy(update={"continue_from": SHOT_BEFORE})
    check_options(wanted, model)
    check_driving(wanted, model)
    check_inputs(wanted, model)
    is_later_shot = "size" in fixed
    shape_notices: list[str] = []
    if wanted.driving_video and "size" in asked and not is_later_shot:
        wanted, shape_notices = with_image_shape(wanted, definition.size_multiple)
    length_notices: list[str] = []
    if seconds:
        frames, length_notices = frames_for(
            seconds, _snapped(wanted, model), definition.frame_counts, request.is_trimmed
        )
        wanted = wanted.model_copy(update={"frames": frames})
        asked["frames"] = frames
    if model.spec.traits.keeps_short_side and not (has_own_size or is_later_shot):
        asked.pop("size", None)  # a preset's size then gives way to a picture's shape, as the model's own does
    implied, input_notices = implied_by_inputs(wanted, asked, model, is_later_shot)
    wanted = wanted.model_copy(update=implied)
    wanted = wanted.model_copy(update={"window": values.get("window") or _default_window(wanted, model, bool(seconds))})
    snapped = _snapped(wanted, model)

    loras, hub_loras, lora_notices = resolve_loras([definition.defaults.loras or (), *request.loras], model, settings)
    changes = _dependent_options(snapped, model) | {"attention": _attention(snapped, model), "loras": tuple(loras)}
    resolved = with_control_checked(snapped.model_copy(update=changes), settings)
    _check_limits(resolved, model)
    bar_notices: list[str] = []
    if resolved.driving_video and not is_later_shot:  # all shots are delivered at the first one's size
        resolved, bar_notices = without_bars(resolved)

    notices = [
        _vocabulary_notice(resolved, model),
        *length_notices,
        *check_length(resolved, model),
        *shape_notices,
        *input_notices,
        *bar_notices,
        mask_notice(resolved),
        *_snap_notices(wanted, snapped, definition),
        _strength_notice(resolved),
        *lora_notices,
        *few_step_notices(resolved, model),
        *check_svi(resolved, model),
    ]
    return resolved, hub_loras, [notice for notice in notices if notice]


def draws_seed(job: Job, model: Model) -> bool:
    """Whether the job's seed is random: no layer states one, or the last that does says -1."""
    return asked_for(job).get("seed", model.definition.defaults.seed) in (None, DRAWN_SEED)


def _with_defaults(asked: dict[str, Any], model: Model, settings: Settings) -> dict[str, Any]:
    """The options of the preset and the job, with the gaps filled from the settings and the model."""
    defaults = COMMON_DEFAULTS | {"fps": model.fps} | model.definition.defaults.given()
    values = layered(defaults | settings.job_defaults(), asked)
    negative_prompt = values["negative_prompt"] or defaults["negative_prompt"]
    return values | {
        "model": model.id,
        "preset": asked.get("preset") or None,
        "model_low": model.low,
        "shots": None,
        **dict.fromkeys(EXPANDED),
        "keep_source": asked.get("keep_source") or None,
        "negative_prompt": negative_prompt,
        "driving_prompt": values.get("driving_prompt") or defaults.get("driving_prompt"),
    }


def _default_window(job: ResolvedJob, model: Model, is_in_seconds: bool) -> int:
    """The model's usual length, or the whole video if that has to be one window."""
    window = model.definition.defaults.frames or job.frames
    # Five new seconds after an overlap of 5 are 85 frames. One more latent frame is better than a window for it alone.
    if is_in_seconds and first_kept(job) > 1 and job.frames == window + model.definition.frame_multiple:
        window = job.frames
    # RIFLEx exists to make one window longer than the usual length.
    if job.riflex or not model.spec.traits.has_windows:
        window = max(window, job.frames)
    return min(window, MAX_WINDOW)


def _dependent_options(job: ResolvedJob, model: Model) -> dict[str, Any]:
    """The options that depend on the model or on other options. One that does not apply becomes None."""
    options: dict[str, Any] = {"strength": None, "guidance_low": None, "boundary": None}
    if job.video:
        options["strength"] = job.strength or DEFAULT_STRENGTH
    if model.definition.has_two_experts:
        options["guidance_low"] = job.guidance if job.guidance_low is None else job.guidance_low
        options["boundary"] = job.boundary
    if not model.spec.traits.has_windows:
        options["window"] = min(max(job.window, job.frames), MAX_WINDOW)
    return options


def _attention(job: ResolvedJob, model: Model) -> str:
    """The job's attention mode. A model that was trained with a sparse mode gives wrong results with any other."""
    trained = model.spec.traits.trained_attention
    if job.attention in TRAINED and not trained:
        raise UserError(
            f'Attention "{job.attention}" needs a checkpoint trained with it, and {model.id} has no '
            f'{TRAINED[job.attention]}. Use "sol".'
        )
    if trained and job.attention not in ("auto", trained):
        raise UserError(
            f'{model.id} was trained with attention "{trained}", and cannot run "{job.attention}". Use "auto".'
        )
    return trained or job.attention


def _check_limits(job: ResolvedJob, model: Model) -> None:
    """Raises `UserError` for options that are each valid, but not together or not with this model."""
    traits = model.spec.traits
    if not traits.can_continue and job.frames > job.window:
        raise UserError(
            f"frames: {model.id} cannot continue a clip, so it makes {MAX_WINDOW} frames at most. Ask for fewer, or "
            "choose a model that takes an image."
        )
    if job.overlap >= job.window and (job.frames > job.window or job.continue_from):
        raise UserError(f"overlap {job.overlap} leaves no new frames in a window of {job.window}. Make it smaller.")
    if beyond := [layer for layer in job.skip_layers if layer >= traits.layers]:
        raise UserError(f"skip_layers: {model.id} has no block {beyond[0]}. Choose from 0 to {traits.layers - 1}.")
    if job.cfg_zero_steps >= job.steps_run:
        raise UserError(
            f"cfg_zero_steps {job.cfg_zero_steps} would zero all {job.steps_run} steps that run. Make it smaller."
        )
    if job.boundary and job.boundary < 1:
        raise UserError(f"boundary is a timestep from 0 to 1000, not a share. Write {1000 * job.boundary:g}.")
    if len(job.loras) > MAX_LORAS:
        raise UserError(
            f"loras: the job, its presets and its model have {len(job.loras)} in all. The limit is {MAX_LORAS}."
        )


def _snapped(job: ResolvedJob, model: Model) -> ResolvedJob:
    """The job with its size and frame counts moved to the nearest values that the model and our limits accept."""
    definition = model.definition
    multiple = definition.size_multiple
    width = max(_nearest(job.width, multiple, MAX_SIDE), multiple)
    height = max(_nearest(job.height, multiple, min(MAX_SIDE, MAX_PIXELS // width)), multiple)
    counts = {key: definition.frame_counts.nearest(getattr(job, key), limit) for key, limit in _FRAME_LIMITS.items()}
    if model.spec.traits.clip_frames:  # it has no windows to overlap, and continues from single frames
        del counts["overlap"]
    return job.model_copy(update={"size": f"{width}x{height}"} | counts)


def _nearest(value: int, multiple: int, limit: int) -> int:
    """The nearest multiple that is not above `limit`. A tie is rounded down."""
    return min(value + (multiple - 1) // 2, limit) // multiple * multiple


def _snap_notices(wanted: ResolvedJob, snapped: ResolvedJob, definition: Definition) -> list[str]:
    """A notice for each value that `_snapped` changed."""
    rules = {"size": f"sides that are multiples of {definition.size_multiple}"}
    rules |= dict.fromkeys(_FRAME_LIMITS, f"{definition.frame_counts} frames")
    if wanted.window == wanted.frames:
        del rules["window"]
    return [
        f"{key} {getattr(wanted, key)} became {getattr(snapped, key)}: the model needs {rule}."
        for key, rule in rules.items()
        if getattr(wanted, key) != getattr(snapped, key)
    ]


def _strength_notice(job: ResolvedJob) -> str | None:
    """Says so if whole steps cannot make up the share that `strength` asks for."""
    share = round(job.steps_run / job.steps, 2)
    if job.strength is None or share == round(job.strength, 2):
        return None
    return f"strength {job.strength:g} acts as {share:g}: it runs {job.steps_run} of the {job.steps} steps."


def _definition_notices(asked: dict[str, Any], model: Model, settings: Settings) -> list[str]:
    """Notices about the defaults of a model's definition that give way unseen."""
    defaults = model.definition.defaults.given()
    notices = [
        f"defaults.{key} of {model.id} has no effect: only a job or a preset can set it."
        for key in _NOT_FROM_A_DEFINITION
        if key in defaults
    ]
    for key, saved in settings.job_defaults().items():
        if key not in asked and defaults.get(key, saved) != saved:
            notices.append(f'The saved {key} "{saved}" overrides "{defaults[key]}", the default of {model.id}.')
    return notices


def _undrawn_notice(asked: dict[str, Any]) -> str | None:
    if "wildcards" not in asked and (wildcard := first_wildcard(asked)):
        return f"{wildcard[:40]} is taken as it is written. To draw it from the seed, turn wildcards on."
    return None


def _folder_notices(settings: Settings) -> list[str]:
    absent = [folder for folder in settings.model_folders if not is_dir(user_path(folder))]
    return [f'model_folders: "{folder}" is not a folder, so it was not searched.' for folder in absent]


def _default_model_notice(model: Model) -> str:
    if model.id == DEMO:
        return f"No model was named and no GPU is in use, so this is the demo. For Wan, use --model {STANDARD}."
    return f"No model was named, so this is {model.id}."


def _vocabulary_notice(job: ResolvedJob, model: Model) -> str | None:
    """Names the words of the prompts that the demo does not know."""
    if model.vocabulary is None:
        return None
    prompts = [*(job.window_prompts or [job.prompt]), job.negative_prompt]
    words = dict.fromkeys(re.findall(r"[^\W_]+", " ".join(prompts).lower()))
    if unknown := [word for word in words if word not in model.vocabulary]:
        return f"The model does not know: {', '.join(unknown[:10])}. Its words are: {', '.join(model.vocabulary)}."
    return None
