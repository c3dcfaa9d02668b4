"""Reads the settings of any version of WanGP into one validated set of values."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from reelwright.job.schema import Schema
from reelwright.job.values import MAX_STEPS, Size
from reelwright.wangp.architectures import Architecture
from shared.errors import UserError

# Old keys, and their present names.
_RENAMED = {
    "slg_switch": "perturbation_switch",
    "slg_layers": "perturbation_layers",
    "slg_start_perc": "perturbation_start_perc",
    "slg_end_perc": "perturbation_end_perc",
    "tea_cache_start_step_perc": "skip_steps_start_step_perc",
    "MMAudio_prompt": "postprocess_audio_prompt",
    "MMAudio_neg_prompt": "postprocess_audio_neg_prompt",
}
_OLD_PROMPT_MODES = {"0": "G", "1": "W", "2": "FG", "": "FG", "P": "PG"}

Paths = Annotated[
    list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) and value else value or [])
]
Letters = Annotated[str, BeforeValidator(lambda value: str(value).upper())]
Word = Annotated[str, BeforeValidator(lambda value: str(value).lower())]
Method = Annotated[str, BeforeValidator(lambda value: str(value or "").strip().lower())]  # empty is off
Percent = Annotated[float, Field(ge=0, le=100)]


class WangpOptions(Schema):
    """The keys that become part of a job, with the defaults that all models share."""

    prompt: str = ""
    negative_prompt: str = ""
    alt_prompt: str = ""
    multi_prompts_gen_type: Letters = "PG"
    multi_images_gen_type: int = 0
    repeat_generation: int = Field(default=1, ge=1)
    batch_size: int = Field(default=1, ge=1)
    image_mode: int = 0
    output_filename: str = ""
    resolution: Size = "832x480"
    video_length: Word = "81"
    force_fps: Word = ""
    seed: int = -1

    num_inference_steps: int = Field(default=30, ge=1, le=MAX_STEPS)
    sample_solver: Word = "unipc"
    flow_shift: float = Field(default=5, gt=0)
    guidance_phases: int = Field(default=1, ge=0, le=3)
    guidance_scale: float = 5
    guidance2_scale: float = 5
    guidance3_scale: float = 5
    switch_threshold: float = 0
    switch_threshold2: float = 0
    model_switch_phase: int = Field(default=1, ge=1, le=2)
    activated_loras: Paths = Field(default_factory=list)
    loras_multipliers: Any = ""

    NAG_scale: float = 1
    NAG_tau: float = 3.5
    NAG_alpha: float = 0.5
    cfg_star_switch: int = 0
    cfg_zero_step: int = -1
    perturbation_switch: int = 0
    perturbation_layers: list[int] = Field(default_factory=lambda: [9])
    perturbation_start_perc: Percent = 10
    perturbation_end_perc: Percent = 90
    RIFLEx_setting: int = 0

    image_prompt_type: Letters = ""
    video_prompt_type: Letters = ""
    image_start: Paths = Field(default_factory=list)
    image_end: Paths = Field(default_factory=list)
    image_refs: Paths = Field(default_factory=list)
    video_source: Paths = Field(default_factory=list)
    keep_frames_video_source: Method = ""
    video_guide: Paths = Field(default_factory=list)
    video_mask: Paths = Field(default_factory=list)
    mask_expand: int = 0
    denoising_strength: float = Field(default=1, ge=0, le=1)
    control_net_weight: float = 1
    remove_background_images_ref: int = 1

    sliding_window_size: int = Field(default=129, ge=5)
    sliding_window_overlap: int = Field(default=5, ge=0)
    sliding_window_discard_last_frames: int = Field(default=0, ge=0)
    sliding_window_color_correction_strength: float = 0
    sliding_window_overlap_noise: float = 0

    temporal_upsampling: Method = ""
    spatial_upsampling: Method = ""
    postprocess_audio: Method = ""
    audio_source: Paths = Field(default_factory=list)


def read_options(settings: dict[str, Any]) -> WangpOptions:
    """Validates the keys that `WangpOptions` knows. `leftovers.py` reports the others."""
    known = {key: value for key, value in settings.items() if key in WangpOptions.model_fields}
    return WangpOptions.parse({key: int(value) if isinstance(value, bool) else value for key, value in known.items()})


def from_lset(preset: dict[str, Any]) -> dict[str, Any]:
    """An .lset file, which is a preset of LoRAs, as ordinary settings."""
    prompt = {"prompt" if preset.get("full_prompt") else "lset_note": preset.get("prompt")}
    return {"activated_loras": preset.get("loras"), "loras_multipliers": preset["loras_mult"], **prompt}


def upgraded(settings: dict[str, Any], architecture: Architecture) -> dict[str, Any]:
    """The settings as the latest WanGP would write them. Nulls, which mean the default, are dropped."""
    new = {_RENAMED.get(key, key): value for key, value in settings.items() if value is not None}
    if prompts := new.pop("prompts", None):
        new["prompt"] = prompts
    if isinstance(letters := new.get("image_prompt_type"), int):
        new["image_prompt_type"] = "SE" if letters else "S"
    if speed := new.pop("tea_cache_setting", None):
        new |= {"skip_steps_cache_type": "tea", "skip_steps_multiplier": speed}
    mode = str(new.get("multi_prompts_gen_type"))
    if mode in _OLD_PROMPT_MODES:
        new["multi_prompts_gen_type"] = _OLD_PROMPT_MODES[mode]
    version = _number(new, "settings_version") or float("inf")  # a file without one counts as the latest
    if version < 2.22 and new.get("remove_background_images_ref") == 2:
        new["video_prompt_type"] = str(new.get("video_prompt_type", "")).replace("I", "KI")
    if version < 2.24 and (architecture.experts == 2 or _number(new, "switch_threshold") > 0):
        new["guidance_phases"] = max(_number(new, "guidance_phases"), 2)
    if version < 2.32 and architecture.defaults.get("image_prompt_type") and not new.get("image_prompt_type"):
        new["image_prompt_type"] = "S"
    if version < 2.47:
        new.pop("self_refiner_setting", None)
    if new.pop("MMAudio_setting", None):
        new.setdefault("postprocess_audio", "mmaudio")
    if version < 2.59 and "R" in (sound_letters := str(new.get("audio_prompt_type", ""))):
        new.setdefault("postprocess_audio", "control")
        new["audio_prompt_type"] = sound_letters.replace("R", "")
    if version < 2.59 and new.get("audio_source"):
        new.setdefault("postprocess_audio", "custom")
    return new


def _number(settings: dict[str, Any], key: str) -> float:
    """A setting as a number, or 0 if it is absent."""
    try:
        return float(settings.get(key) or 0)
    except (TypeError, ValueError, OverflowError) as error:
        raise UserError(f"{key} must be a number. Correct it, or leave it out.") from error
