"""How the page names, groups and shows each key of `Job`. A new key gets a control by itself, in the last group."""

import json
from typing import Any

from models.family import Traits
from reelwright.job.options import INPUTS, Job
from reelwright.job.values import (
    BACKGROUNDS,
    CACHES,
    CONTROLS,
    FORMATS,
    METADATA,
    NONE,
    PRECISIONS,
    QUALITIES,
    SAMPLERS,
    SOURCE,
)
from shared.attention.modes import REFUSED, TRAINED, mode_names

LABELS = {
    "model_low": "Low-noise model",
    "image": "Start image",
    "video": "Video to restyle",
    "continue_from": "Video to extend",
    "keep_source": "Keep the whole video",
    "strength": "Restyle strength",
    "control": "Follow its",
    "control_mask": "Mask",
    "control_scale": "Control strength",
    "repeat": "Number of videos",
    "loras": "LoRAs",
    "guidance_low": "Guidance, low noise",
    "nag_scale": "NAG scale",
    "cfg_zero_star": "CFG-Zero*",
    "cfg_zero_steps": "CFG-Zero* steps",
    "riflex": "RIFLEx",
    "svi": "SVI 2 Pro",
    "fps": "Frame rate",
    "cache": "Step cache",
    "audio": "Sound",
    "output_fps": "Delivered frame rate",
    "output_size": "Delivered size",
    "name": "File name",
}
IMAGES = ("image", "end_image", "reference_images")
FILE_KEYS = (*INPUTS, "audio")

# The options that are shown beside an input, and that apply only once it is given.
OPTIONS_OF_INPUT = {
    "video": ("strength",),
    "continue_from": ("keep_source",),
    "control_video": ("control", "control_scale"),
    "control_mask": ("invert_mask", "grow_mask"),
    "reference_images": ("remove_background",),
    "driving_video": ("driving_prompt",),
}
_IN_VIEW = ("model", "preset", "prompt", "shots", "loras", "seconds", "quality", "repeat", *INPUTS)
_GROUPS = {
    "Finishing": ("audio", "output_fps", "interpolator", "output_size", "upscaler"),
    "Seed, size and frames": ("seed", "size", "frames", "fps"),
    "Prompting": ("negative_prompt", "nag_scale", "wildcards", "wildcard_folder"),
    "Sampling": (
        *("steps", "guidance", "guidance_low", "sampler", "shift", "boundary", "model_low"),
        *("cfg_zero_star", "cfg_zero_steps", "skip_layers", "skip_span"),
    ),
    "Long videos": ("window", "overlap", "colour_match", "svi", "riflex", "window_prompts"),
    "Speed": (
        *("attention", "precision", "cache", "cache_threshold"),
        *("density", "radial_decay", "dense_steps", "dense_layers"),
    ),
    "File": ("name", "format", "metadata"),
}
_PLACED = {key for keys in (_IN_VIEW, *OPTIONS_OF_INPUT.values(), *_GROUPS.values()) for key in keys}
GROUPS = _GROUPS | {"Other options": tuple(key for key in Job.model_fields if key not in _PLACED)}

# In place of a key's own description, where that is written for the command line.
_HINTS = {
    "seed": "Blank draws one. Several, like 1, 2, 3, make a video each.",
    "size": "Width and height, like 832x480, in place of Shape and Resolution.",
    "frames": "The length in frames, in place of Seconds.",
    "negative_prompt": "What to avoid.",
    "model_low": "The low-noise expert's file, if Model is the high-noise one. Type none to run that alone.",
    "window_prompts": "One on each line, in place of Prompt. The last serves the rest.",
    "skip_layers": "Blocks that the negative pass skips, like 9,10, or none.",
    "output_fps": "More frames in the same time, like 32 or 60.",
    "interpolator": "What makes those frames.",
    "upscaler": "What scales the picture.",
    "strength": "From 0 to 1. At 1, nothing of the video is kept.",
    "control_scale": "How hard the video steers.",
    "grow_mask": "In pixels. Below 0, it shrinks.",
    "driving_prompt": "What the driving video shows.",
}
_CHOICES = {
    "sampler": SAMPLERS,
    "precision": PRECISIONS,
    "quality": QUALITIES,
    "format": FORMATS,
    "cache": CACHES,
    "metadata": METADATA,
    "control": CONTROLS,
    "remove_background": BACKGROUNDS,
    "audio": [SOURCE, NONE],
}
_CHOICE_TITLES = {
    ("quality", "exact"): "exact: no shortcuts",
    ("quality", "fast"): "fast: 8-bit maths",
    ("quality", "turbo"): "turbo: skips work too",
    ("audio", SOURCE): "the input video's own",
    ("control", NONE): "pictures as they are",
    ("format", "png"): "png: a folder of frames",
}
_SEPARATORS = {"window_prompts": "\n", "shots": "\n", "preset": " + "}  # between a list's items, if not a comma


def label(key: str) -> str:
    """The name that the page shows for a job's key."""
    return LABELS.get(key, key.replace("_", " ").capitalize())


def hint(key: str) -> str:
    """A line that explains an option. A list of choices needs none."""
    return _HINTS.get(key) or ("" if key in _CHOICES or key == "attention" else Job.model_fields[key].description or "")


def is_switch(key: str) -> bool:
    """Whether the key is one of a job's that are on or off."""
    return key in Job.model_fields and Job.model_fields[key].annotation == bool | None


def choices(key: str) -> list[str] | None:
    """The values that an option's list offers, or None if it is typed."""
    if is_switch(key):
        return ["on", "off"]
    return mode_names() if key == "attention" else _CHOICES.get(key)


def suits_model(attention: str, traits: Traits | None) -> bool:
    """Whether to offer an attention mode for a model. Some modes need weights that only some models have."""
    if attention not in REFUSED and attention not in TRAINED:
        return True
    return traits is not None and attention in (*traits.attention_parts, traits.trained_attention)


def choice_title(key: str, choice: str) -> str:
    return _CHOICE_TITLES.get((key, choice), choice)


def as_text(key: str, value: Any) -> str:
    """A job's value as its control shows it. Numbers are text too, which keeps all 64 bits of a seed."""
    if key == "shots" and value:
        value = [json.dumps(shot, ensure_ascii=False) for shot in value]
    if key == "skip_layers" and value == []:
        return NONE
    if isinstance(value, list):
        return _SEPARATORS.get(key, ",").join(str(item).replace("\n", " ") for item in value)
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, float):
        return str(value).removesuffix(".0")
    return "" if value is None else str(value)


def as_value(key: str, text: str) -> Any:
    """A control's text as a job's value, or None if it is blank."""
    if key == "window_prompts":
        return [line for line in text.splitlines() if line.strip()] or None
    if key == "skip_layers" and text.strip().lower() == NONE:
        return []
    return text.strip() or None
