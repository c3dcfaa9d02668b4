"""A control for each key of `Job`, so that a new key appears on the page by itself."""

from typing import Any

import gradio as gr

from reelwright.job.options import CACHES, FORMATS, PRECISIONS, QUALITIES, SAMPLERS, Job
from shared.attention.modes import mode_names

LABELS = {
    "image": "Start image",
    "video": "Video to restyle",
    "continue_from": "Video to continue",
    "strength": "Restyle strength",
    "guidance_low": "Guidance, low noise",
    "nag_scale": "NAG scale",
    "cfg_zero_star": "CFG-Zero*",
    "cfg_zero_steps": "CFG-Zero* steps",
    "riflex": "RIFLEx",
    "fps": "Frame rate",
    "name": "File name",
}
_SHORT = ("size", "frames", "steps", "seed", "guidance", "guidance_low", "sampler")

# Gradio's own opens an upload, and fails on a bad one without a reason. Our loader converts it, or says why it cannot.
# A subclass would not do: defining one makes Gradio write a .pyi file into this package.
gr.Image.preprocess = lambda _, upload: upload and upload.path


def label(key: str) -> str:
    return LABELS.get(key, key.replace("_", " ").capitalize())


def option_field(key: str) -> Any:
    """Numbers are typed as text: that can be left blank for the default, and keeps all 64 bits of a seed."""
    field = Job.model_fields[key]
    info = None if key in (*_SHORT, "attention", "precision") else field.description
    common = {"label": label(key), "info": info, "min_width": 100 if key in _SHORT else 260}
    if choices := _choices(key):
        return gr.Dropdown([("Default", ""), *choices], value="", **common)
    if key in ("negative_prompt", "window_prompts"):
        return gr.Textbox(lines=2, max_lines=6, **common)
    return gr.Textbox(max_lines=1, **common)


def media_field(key: str) -> Any:
    common = {"label": label(key), "height": 104, "min_width": 150, "elem_id": key, "elem_classes": "rw-input"}
    if key in ("image", "end_image"):
        return gr.Image(type="filepath", sources=["upload"], buttons=[], **common)
    if key in ("control_mask", "reference_images"):
        return gr.File(file_count="multiple" if key == "reference_images" else "single", **common)
    return gr.Video(sources=["upload"], include_audio=True, buttons=[], **common)


def as_text(key: str, value: Any) -> str:
    if isinstance(value, list):
        return ("\n" if key == "window_prompts" else ",").join(map(str, value))
    if isinstance(value, bool):
        return "on" if value else "off"
    return "" if value is None else str(value)


def as_value(key: str, shown: Any) -> Any:
    """None for a blank."""
    if isinstance(shown, str) and key == "window_prompts":
        return [line for line in shown.splitlines() if line.strip()] or None
    return (shown.strip() if isinstance(shown, str) else shown) or None


def _choices(key: str) -> list[str] | None:
    if Job.model_fields[key].annotation == bool | None:
        return ["on", "off"]
    lists = {"sampler": SAMPLERS, "precision": PRECISIONS, "quality": QUALITIES, "format": FORMATS, "cache": CACHES}
    return mode_names() if key == "attention" else lists.get(key)
