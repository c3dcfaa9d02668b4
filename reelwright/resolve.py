"""Makes every choice that a job left open."""

import re
import secrets
from collections.abc import Callable

from reelwright.catalogue import DEMO, STANDARD, Model, default_model
from reelwright.definition import Definition
from reelwright.folders import user_path
from reelwright.job import Job, ResolvedJob
from reelwright.job_files import read_preset
from reelwright.settings import Settings
from shared.errors import UserError

_BASE = {"negative_prompt": "", "sampler": "unipc", "quality": "fast", "format": "mp4"}


def resolve(
    job: Job, settings: Settings, device: str, find_model: Callable[[str], Model]
) -> tuple[ResolvedJob, Model, list[str]]:
    """Layers, last wins: the model's definition, the saved settings, the preset, the job. Also returns notices."""
    asked = (read_preset(job.preset)[0].given() if job.preset else {}) | job.given()
    if not asked.get("prompt"):
        raise UserError("The job has no prompt. Say what the video should show.")
    model = find_model(asked.get("model") or default_model(device))
    defaults = _BASE | {"fps": model.fps} | model.definition.defaults.given()
    saved = {"attention": settings.attention, "precision": settings.precision}
    values = defaults | saved | {"seed": secrets.randbelow(2**32)} | asked
    values |= {"model": model.id, "negative_prompt": values["negative_prompt"] or defaults["negative_prompt"]}
    if model.definition.conditioning != "text":
        values.setdefault("window", defaults["frames"])
    if "video" in values:
        values.setdefault("strength", 0.7)
    wanted = ResolvedJob.parse(values).with_paths(user_path)
    resolved = _snapped(wanted, model.definition)
    notices = [
        None if "model" in asked else _default_model_notice(model),
        model.definition.notice,
        _vocabulary_notice(resolved, model),
        *_snap_notices(wanted, resolved, model.definition),
    ]
    return resolved, model, [notice for notice in notices if notice]


def _snapped(job: ResolvedJob, definition: Definition) -> ResolvedJob:
    sides = job.width, job.height
    width, height = (max(_nearest(side, definition.size_multiple), definition.size_multiple) for side in sides)
    frames = _nearest(job.frames - 1, definition.frame_multiple) + 1
    return job.model_copy(update={"size": f"{width}x{height}", "frames": frames})


def _nearest(value: int, multiple: int) -> int:
    return (value + (multiple - 1) // 2) // multiple * multiple


def _snap_notices(wanted: ResolvedJob, got: ResolvedJob, definition: Definition) -> list[str]:
    rules = {
        "size": f"sides that are multiples of {definition.size_multiple}",
        "frames": f"{definition.frame_multiple}n + 1 frames",
    }
    return [
        f"{key} {getattr(wanted, key)} became {getattr(got, key)}: the model needs {rule}."
        for key, rule in rules.items()
        if getattr(wanted, key) != getattr(got, key)
    ]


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
