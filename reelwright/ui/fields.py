"""A control for each key of `Job`, so that a new key appears on the page by itself."""

import json
from typing import Any

import gradio as gr

from reelwright.job.options import Job
from reelwright.job.values import CACHES, FORMATS, METADATA, PRECISIONS, QUALITIES, SAMPLERS
from reelwright.ui.finishing_list import METHOD_KEYS
from shared.attention.modes import mode_names

LABELS = {
    "model_low": "Low-noise model",
    "image": "Start image",
    "video": "Video to restyle",
    "continue_from": "Video to continue",
    "strength": "Restyle strength",
    "guidance_low": "Guidance, low noise",
    "nag_scale": "NAG scale",
    "cfg_zero_star": "CFG-Zero*",
    "cfg_zero_steps": "CFG-Zero* steps",
    "riflex": "RIFLEx",
    "svi": "SVI 2 Pro",
    "fps": "Frame rate",
    "audio": "Sound",
    "output_fps": "Delivered frame rate",
    "output_size": "Delivered size",
    "name": "File name",
}
_SEPARATORS = {"window_prompts": "\n", "shots": "\n", "preset": " + "}  # between a list's items, if not a comma
_SHORT = ("size", "frames", "seconds", "steps", "seed", "guidance", "guidance_low", "sampler")

# Gradio's `preprocess` opens an uploaded image, and fails on a bad one without a reason. We take only the path, so that
# our loader converts the image or says why it cannot.
# A subclass would not do: defining one makes Gradio write a .pyi file into this package.
gr.Image.preprocess = lambda _, upload: upload and upload.path


def label(key: str) -> str:
    """The name that the page shows for a job's key."""
    return LABELS.get(key, key.replace("_", " ").capitalize())


def option_field(key: str) -> Any:
    """The control for an option.

    Numbers are typed as text, which can be left blank for the default, and keeps all 64 bits of a seed.
    """
    field = Job.model_fields[key]
    info = None if key in (*_SHORT, "attention", "precision") else field.description
    common = {"label": label(key), "info": info, "min_width": 100 if key in _SHORT else 260}
    if key in METHOD_KEYS:  # the form lists the choices, since they depend on the model folders
        return gr.Dropdown([("Default", "")], value="", allow_custom_value=True, **common)
    if choices := _choices(key):
        return gr.Dropdown([("Default", ""), *choices], value="", **common)
    if key in ("negative_prompt", "window_prompts", "shots"):
        return gr.Textbox(lines=2, max_lines=6, **common)
    return gr.Textbox(max_lines=1, **common)


def media_field(key: str) -> Any:
    """The upload control for an image or video input."""
    common = {"label": label(key), "height": 104, "min_width": 150, "elem_id": key, "elem_classes": "rw-input"}
    if key in ("image", "end_image"):
        return gr.Image(type="filepath", sources=["upload"], buttons=[], **common)
    if key in ("control_mask", "reference_images"):
        return gr.File(file_count="multiple" if key == "reference_images" else "single", **common)
    return gr.Video(sources=["upload"], include_audio=True, buttons=[], **common)


def as_text(key: str, value: Any) -> str:
    """A job's value as its control shows it."""
    if key == "shots" and value:
        value = [json.dumps(shot, ensure_ascii=False) for shot in value]
    if isinstance(value, list):
        return _SEPARATORS.get(key, ",").join(map(str, value))
    if isinstance(value, bool):
        return "on" if value else "off"
    return "" if value is None else str(value)


def as_value(key: str, shown: Any) -> Any:
    """A control's content as a job's value, or None if it is blank."""
    if isinstance(shown, str) and key in ("window_prompts", "shots"):
        return [line for line in shown.splitlines() if line.strip()] or None
    if isinstance(shown, str) and key == "preset":
        return [name for name in shown.split(_SEPARATORS[key]) if name.strip()] or None
    return (shown.strip() if isinstance(shown, str) else shown) or None


def _choices(key: str) -> list[str] | None:
    """The values for an option's dropdown, or None if it is typed."""
    if Job.model_fields[key].annotation == bool | None:
        return ["on", "off"]
    lists = {"sampler": SAMPLERS, "precision": PRECISIONS, "quality": QUALITIES, "format": FORMATS, "cache": CACHES}
    lists["metadata"] = METADATA
    return mode_names() if key == "attention" else lists.get(key)
