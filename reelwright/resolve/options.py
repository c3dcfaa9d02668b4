"""Makes every choice that a job left open."""

import re
import secrets
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from reelwright.catalogue.definition import Definition
from reelwright.catalogue.model import DEMO, STANDARD, Model, default_model
from reelwright.job.files import read_preset
from reelwright.job.options import MAX_WINDOW, Job, ResolvedJob, layered
from reelwright.job.settings import Settings
from reelwright.resolve.loras import resolve_loras
from reelwright.resolve.media import check_inputs, implied_by_inputs
from shared.errors import UserError
from shared.files import is_dir
from shared.folders import user_path

_BASE = {"negative_prompt": "", "sampler": "unipc", "quality": "fast", "format": "mp4"}
_STRENGTH = 0.7
_COUNTS = ("frames", "window", "overlap")


def resolve(
    job: Job, settings: Settings, device: str, find_model: Callable[[str], Model]
) -> tuple[ResolvedJob, Model, list[str]]:
    """Layers, last wins: the model's definition, the saved settings, the preset, the job. Also returns notices."""
    preset = read_preset(job.preset)[0] if job.preset else Job()
    asked = layered(preset.given(), job.given())
    if not asked.get("prompt"):
        raise UserError("The job has no prompt. Say what the video should show.")
    model = find_model(asked.get("model") or default_model(device))
    definition = model.definition
    defaults = _BASE | {"fps": model.fps} | definition.defaults.given()
    saved = {"attention": settings.attention, "precision": settings.precision}
    values = layered(defaults | saved | {"seed": secrets.randbelow(2**32)}, asked)
    values |= {"model": model.id, "negative_prompt": values["negative_prompt"] or defaults["negative_prompt"]}
    wanted = ResolvedJob.parse(values | {"loras": ()}).with_paths(user_path)
    check_inputs(wanted, model)
    implied, input_notices = implied_by_inputs(wanted, asked, model)
    wanted = wanted.model_copy(update=implied)
    wanted = wanted.model_copy(update={"window": values.get("window") or _default_window(wanted, definition)})
    snapped = _snapped(wanted, definition)
    layers = [layer.loras or () for layer in (definition.defaults, preset, job)]
    loras, hub_loras, lora_notices = resolve_loras(layers, model, settings)
    resolved = snapped.model_copy(
        update=_settled(snapped, definition) | _trained_attention(snapped, model) | {"loras": tuple(loras)}
    )
    _check_limits(resolved, model)
    notices = [
        None if "model" in asked else _default_model_notice(model),
        definition.notice,
        *model.notices,
        *_folder_notices(settings),
        _vocabulary_notice(resolved, model),
        *input_notices,
        *_snap_notices(wanted, snapped, definition),
        *_idle_notices(resolved, asked, model),
        *lora_notices,
    ]
    takes_coarser = resolved.precision in ("auto", "fp8", "int8") and resolved.quality != "exact"
    model = replace(model, folders=settings.model_folders, takes_coarser=takes_coarser, loras=hub_loras)
    return resolved, model, [notice for notice in notices if notice]


def _default_window(job: ResolvedJob, definition: Definition) -> int:
    own = definition.defaults.frames or job.frames
    is_one_window = definition.conditioning == "text" or job.riflex  # RIFLEx is for a window past the usual
    return min(max(job.frames, own) if is_one_window else own, MAX_WINDOW)


def _settled(job: ResolvedJob, definition: Definition) -> dict[str, Any]:
    """The options whose meaning depends on the model, or on other options."""
    is_two = definition.has_two_experts
    return {
        "strength": (job.strength or _STRENGTH) if job.video else None,
        "guidance_low": (job.guidance if job.guidance_low is None else job.guidance_low) if is_two else None,
        "boundary": job.boundary if is_two else None,
        "window": min(max(job.window, job.frames), MAX_WINDOW) if definition.conditioning == "text" else job.window,
    }


def _trained_attention(job: ResolvedJob, model: Model) -> dict[str, Any]:
    """Without its gates, or with dense attention, such a checkpoint would compute something else."""
    if job.attention == "vsa" and not model.config.gated:
        raise UserError(
            f'Attention "vsa" needs a checkpoint trained with it, and {model.id} has no to_gate_compress. Use "sol".'
        )
    if model.config.gated and job.attention not in ("auto", "vsa"):
        raise UserError(f'{model.id} was trained with attention "vsa", and cannot run "{job.attention}". Use "auto".')
    return {"attention": "vsa"} if model.config.gated else {}


def _check_limits(job: ResolvedJob, model: Model) -> None:
    if model.definition.conditioning == "text" and job.frames > job.window:
        raise UserError(
            f"frames: {model.id} cannot continue a clip, so it makes {MAX_WINDOW} frames at most. Ask for fewer, or "
            "choose a model that takes an image."
        )
    if job.overlap >= job.window and (job.frames > job.window or job.continue_from):
        raise UserError(f"overlap {job.overlap} leaves no new frames in a window of {job.window}. Make it smaller.")
    if beyond := [layer for layer in job.skip_layers if layer >= model.config.layers]:
        raise UserError(
            f"skip_layers: {model.id} has no block {beyond[0]}. Choose from 0 to {model.config.layers - 1}."
        )
    if job.cfg_zero_steps >= job.steps:
        raise UserError(f"cfg_zero_steps {job.cfg_zero_steps} would zero all {job.steps} steps. Make it smaller.")


def _idle_notices(job: ResolvedJob, asked: dict[str, Any], model: Model) -> list[str]:
    """About options that were set, but have nothing to act on."""
    is_guided = job.guidance != 1 or job.guidance_low not in (None, 1)
    reasons = {
        "strength": not job.video and "there is no video to restyle",
        "guidance_low": job.guidance_low is None and f"{model.id} has one expert",
        "boundary": job.boundary is None and f"{model.id} has one expert",
        "control_scale": job.control_scale != 1 and model.definition.conditioning != "vace" and "the model is not VACE",
        "cfg_zero_star": job.cfg_zero_star and not is_guided and "guidance 1 runs no negative pass",
        "skip_layers": job.skip_layers and not is_guided and "guidance 1 runs no negative pass",
        "window": model.definition.conditioning == "text"
        and asked.get("window", job.frames) < job.frames
        and f"{model.id} cannot continue a clip, so it runs in one window",
    }
    notices = [f"{key} has no effect: {reason}." for key, reason in reasons.items() if reason and key in asked]
    if job.frames <= job.window and len(job.window_prompts) > 1:
        notices.append(f"Only the first of window_prompts is used: {job.frames} frames make one window.")
    return notices


def _snapped(job: ResolvedJob, definition: Definition) -> ResolvedJob:
    sides = job.width, job.height
    width, height = (max(_nearest(side, definition.size_multiple), definition.size_multiple) for side in sides)
    counts = {key: _nearest(getattr(job, key) - 1, definition.frame_multiple) + 1 for key in _COUNTS}
    return job.model_copy(update={"size": f"{width}x{height}"} | counts)


def _nearest(value: int, multiple: int) -> int:
    return (value + (multiple - 1) // 2) // multiple * multiple


def _snap_notices(wanted: ResolvedJob, got: ResolvedJob, definition: Definition) -> list[str]:
    rules = {"size": f"sides that are multiples of {definition.size_multiple}"}
    rules |= dict.fromkeys(_COUNTS, f"{definition.frame_multiple}n + 1 frames")
    if wanted.window == wanted.frames:
        del rules["window"]
    return [
        f"{key} {getattr(wanted, key)} became {getattr(got, key)}: the model needs {rule}."
        for key, rule in rules.items()
        if getattr(wanted, key) != getattr(got, key)
    ]


def _folder_notices(settings: Settings) -> list[str]:
    absent = [folder for folder in settings.model_folders if not is_dir(user_path(folder))]
    return [f'model_folders: "{folder}" is not a folder, so it was not searched.' for folder in absent]


def _default_model_notice(model: Model) -> str:
    if model.id == DEMO:
        return f"No model was named and no GPU is in use, so this is the demo. For Wan, use --model {STANDARD}."
    return f"No model was named, so this is {model.id}."


def _vocabulary_notice(job: ResolvedJob, model: Model) -> str | None:
    if model.vocabulary is None:
        return None
    words = dict.fromkeys(re.findall(r"[^\W_]+", f"{job.prompt} {job.negative_prompt}".lower()))
    if unknown := [word for word in words if word not in model.vocabulary]:
        return f"The model does not know: {', '.join(unknown[:10])}. Its words are: {', '.join(model.vocabulary)}."
    return None
