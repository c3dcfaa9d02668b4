"""Reads ComfyUI's `extra_model_paths.yaml`, in which users name the model folders on their other disks."""

import os
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from reelwright.job.documents import read_text
from shared.errors import UserError
from shared.files import is_dir

FILE_NAMES = ("extra_model_paths.yaml", "extra_models_config.yaml")  # the second is ComfyUI Desktop's
# PyYAML takes seconds for a megabyte, and for brackets nested hundreds deep.
MAX_CHARACTERS = 2**16
MAX_BRACKETS = 100
# The keys whose folders can hold a part of a video model, RIFE or an upscaler.
_MODEL_KEYS = {
    "checkpoints", "diffusers", "diffusion_models", "unet", "unet_gguf",
    "text_encoders", "clip", "clip_gguf", "clip_vision", "vae", "frame_interpolation", "upscale_models",
}  # fmt: skip
_LORA_KEY = "loras"


class ExtraPaths(NamedTuple):
    """The folders that a file names and that exist, and a sentence for each thing in it that could not be used."""

    models: list[Path]
    loras: list[Path]
    problems: list[str]


def read_extra_paths(file: Path) -> ExtraPaths:
    """Reads one file. A broken one is a problem to report, and no reason to stop a job."""
    found = ExtraPaths([], [], [])
    try:
        sections = _read_sections(file)
    except UserError as error:
        return ExtraPaths([], [], [f'"{file}" was not used. {error}'])
    for name, section in sections.items():
        base = _folder(file.parent, next(iter(_lines(section.get("base_path"))), ""))
        keys = [key for key in section if key in _MODEL_KEYS or key == _LORA_KEY]
        named = [(key, _folder(base, line)) for key in keys for line in _lines(section[key])]
        existing = [(key, folder) for key, folder in named if is_dir(folder)]
        for key, folder in existing:
            (found.loras if key == _LORA_KEY else found.models).append(folder)
        # ComfyUI's example lists more folders than most people have, so only a section without any is reported.
        if named and not existing:
            found.problems.append(f'No folder of "{name}" in "{file}" exists, such as "{named[0][1]}".')
    return found


def _read_sections(file: Path) -> dict[str, dict[str, Any]]:
    import yaml  # imported late, since most folders have no such file

    text = read_text(file)
    if len(text) > MAX_CHARACTERS:
        raise UserError(f"It is longer than the limit of {MAX_CHARACTERS:,} characters. Shorten it.")
    if text.count("[") + text.count("{") > MAX_BRACKETS:
        raise UserError(f"It opens more brackets than the limit of {MAX_BRACKETS}. Put each path on a line of its own.")
    try:
        document = yaml.load(text, yaml.BaseLoader) or {}  # this loader makes nothing but strings, lists and dicts
    except (yaml.YAMLError, RecursionError) as error:
        line = f" in line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        raise UserError(
            f"It is not valid YAML{line}. Indent with spaces, and put no double quotes around a path with backslashes."
        ) from error
    if not isinstance(document, dict) or not all(isinstance(value, dict) for value in document.values() if value):
        raise UserError("It must have sections, such as `comfyui:`, with their folders indented below them.")
    return {name: section for name, section in document.items() if section}


def _lines(value: object) -> list[str]:
    """The paths in a value, which has one on each line, or is a list."""
    texts = [text for text in (value if isinstance(value, list) else [value]) if isinstance(text, str)]
    return [line.strip() for text in texts for line in text.splitlines() if line.strip()]


def _folder(base: Path, text: str) -> Path:
    """A path as ComfyUI reads it: with variables and ~ expanded, and from `base` if it is relative."""
    text = os.path.expanduser(os.path.expandvars(text.replace("\\", "/")))  # noqa: PTH111 (see `user_path`)
    if PureWindowsPath(text).drive:  # on another system it names nothing, and is reported as it was written
        return Path(text)
    return Path(os.path.normpath(base / text))
