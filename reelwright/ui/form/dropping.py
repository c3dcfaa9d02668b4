"""What a file does to the form when it is dropped on the page, or opened."""

from contextlib import suppress
from pathlib import Path

from reelwright.comfyui import read_offer
from reelwright.job.documents import blaming, lines_of, read_text
from reelwright.output import read_record, recorded_job
from reelwright.ui.app_state import AppState
from reelwright.ui.fields import label
from reelwright.ui.form import choosing
from reelwright.ui.form.batch_file import holds_several_jobs
from reelwright.ui.form.loading import overlay, state_of
from reelwright.ui.form.parts import put_file
from reelwright.ui.form.reading import Reading
from reelwright.ui.form.state import FormState
from reelwright.ui.form.tasks import task_for
from reelwright.ui.restore import permitted, read_dropped
from reelwright.wangp.prompts import has_macros
from shared.errors import UserError
from shared.media import stills

_VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mts", ".gif")
_SOUND_SUFFIXES = (".mp3", ".wav", ".m4a", ".aac", ".flac", ".ogg", ".opus")
_VIDEO_INPUTS = ("continue_from", "control_video", "driving_video", "video")


def dropped(app: AppState, state: FormState, path: Path) -> FormState:
    """The form after the drop. One of our videos replaces it; any other file changes only what it states."""
    with blaming(Path(path.name)):
        offer = read_offer(path)
        record = None if offer else read_record(path)
        prompts = _prompt_list(path)
    if offer:
        overlay(app, state, offer.job)
        state.report.insert(0, f'"{path.name}": {offer.notice}')
    elif record and "job" in record:
        with blaming(Path(path.name)):
            job, omissions = permitted(app, recorded_job(record))
        state = state_of(app, job)
        state.report = [f'Restored from "{path.name}".', *omissions]
    elif prompts:
        state.set("prompt", "\n".join(prompts))
        state.set("each_line", "on")
        state.shots = []
        state.report.append(f'Each line of "{path.name}" is a prompt, and makes a video.')
    elif key := _input_for(app, state, path):
        _take_settings_or_input(app, state, path, key)
    elif holds_several_jobs(app, path):
        state.batch = str(path)
    else:
        take_settings(app, state, path)
    return state


def take_settings(app: AppState, state: FormState, path: Path) -> None:
    """Lays the first job of a settings file over the form."""
    job, notices = read_dropped(path, app.path_policy.is_remote, app.settings.model_folders)
    job, omissions = permitted(app, job)
    overlay(app, state, job)
    state.report = [f'Taken from "{path.name}".', *state.report, *omissions, *notices]


def _take_settings_or_input(app: AppState, state: FormState, path: Path, key: str) -> None:
    """A picture of WanGP's gives its settings. Any other is itself what the user wants to use."""
    if key != "audio":
        with suppress(UserError):
            return take_settings(app, state, path)
        if key not in Reading(app, state).inputs:
            choosing.choose_task(app, state, task_for([key], None))
    put_file(state, key, str(path))
    state.report.insert(0, f'"{path.name}" is now the {label(key)}.')


def _input_for(app: AppState, state: FormState, path: Path) -> str | None:
    """The input that a photo, a video or a sound track is meant for. None for any other file."""
    suffix = path.suffix.lower()
    if suffix in _SOUND_SUFFIXES:
        return "audio"
    if suffix in _VIDEO_SUFFIXES:
        inputs = Reading(app, state).inputs
        return next((key for key in inputs if key in _VIDEO_INPUTS), "video")
    return "image" if suffix in stills.SUFFIXES else None


def _prompt_list(path: Path) -> list[str]:
    """The prompts in a text file, one on each line. WanGP's macros are left to its importer."""
    if path.suffix.lower() != ".txt" or has_macros(text := read_text(path)):
        return []
    return [line for line in lines_of(text) if line and not line.startswith("#")]
