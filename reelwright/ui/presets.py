"""Saving the form as a preset that the command line can run, and deleting one."""

import json
import re
from pathlib import Path

from reelwright.job.files import VERSION, asked_for, layered_loras, preset_files
from reelwright.job.options import INPUTS, Job
from reelwright.ui.files import is_within, served_folder
from shared.errors import UserError
from shared.files import atomic
from shared.folders import config_folder
from shared.media.names import safe_name


def save_preset(name: str, job: Job) -> Path:
    """Saves the job's options, layered over those of its own presets, and returns the file.

    Uploads are left out, because they last only as long as the page.
    """
    name = "-".join(name.lower().split())
    if not re.fullmatch(r"\w[\w-]{0,39}", name) or safe_name(name) != name:
        raise UserError("The preset needs a name of up to 40 letters, digits and dashes, like harbour-720p.")
    path = config_folder() / "presets" / f"{name}.json"
    if is_own_preset(name):
        path = preset_files()[name]
        if path.suffix.lower() != ".json":
            raise UserError(f'The preset "{name}" is a TOML file, which the page cannot change. Choose another name.')
        if name not in map(str.lower, job.presets):
            raise UserError(f'The preset "{name}" exists. Choose another name, or choose it first to change it.')
    options = asked_for(job)
    if shots := options.get("shots"):
        options["shots"] = [{key: value for key, value in shot.items() if key not in INPUTS} for shot in shots]
    if loras := layered_loras(job):
        options["loras"] = [lora.model_dump(mode="json", exclude_none=True) for lora in loras]
    kept = {key: value for key, value in options.items() if key not in (*INPUTS, "preset")}
    if is_within(kept.get("audio", "/"), served_folder()):
        del kept["audio"]
    try:
        with atomic(path) as partial:
            partial.write_text(json.dumps({"version": VERSION} | kept, indent=2, ensure_ascii=False), encoding="utf-8")
    except OSError as error:
        raise UserError(f"The preset cannot be saved: {error}. Check the free space.") from error
    return path


def is_own_preset(name: str) -> bool:
    """Whether the name is that of a preset that the user saved, and not of a bundled one."""
    path = preset_files().get(name)
    return bool(path and path.is_relative_to(config_folder()))


def delete_preset(name: str) -> None:
    if not is_own_preset(name):
        raise UserError(f'"{name}" is not a preset that you saved, so it cannot be deleted.')
    try:
        preset_files()[name].unlink()
    except OSError as error:
        raise UserError(f'The preset "{name}" cannot be deleted ({error.strerror}). Check its file.') from error
