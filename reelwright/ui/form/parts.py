"""Writes a job's options into the form's state, and changes its lists of shots and LoRAs."""

from collections.abc import Sequence

from reelwright.job.lora import Lora
from reelwright.job.options import Job, Shot
from reelwright.job.values import AUDIO_NAMES, MAX_LORAS, MAX_REFERENCES, MAX_SHOTS
from reelwright.ui.app_state import AppState
from reelwright.ui.fields import FILE_KEYS, as_text
from reelwright.ui.form.state import FormState, LoraRow, Part
from reelwright.ui.lora_list import listed_loras, listed_name
from shared.errors import UserError

MAX_START_IMAGES = 200


def put_options(app: AppState, state: FormState, part: Part, job: Job) -> None:
    """Sets the controls for the keys that the job states, other than its presets and shots. The rest stay."""
    stated = {key: value for key, value in job.given().items() if key not in ("preset", "shots", "loras")}
    for key in stated:  # first, since a job may state two rivals: a prompt and window prompts
        part.clear_with_rivals(key)
    if "guidance" in stated:
        part.clear("guidance_low")
    for key, value in stated.items():
        if key in FILE_KEYS and value not in AUDIO_NAMES:
            part.files[key] = value if isinstance(value, list) else [value]
        else:
            part.values[key] = as_text(key, value)
    if job.loras is not None:
        part.loras = _rows(app, state, job.loras)


def put_shots(app: AppState, state: FormState, shots: Sequence[Shot]) -> None:
    state.shots = [Part(id=state.new_id()) for _ in shots]
    for part, shot in zip(state.shots, shots, strict=True):
        put_options(app, state, part, shot)
        part.added = list(shot.given())


def put_file(part: Part, key: str, path: str) -> None:
    """Gives an input its file. Reference images add up, and any other input has one."""
    paths = [*part.files.get(key, []), path] if key == "reference_images" else [path]
    if len(paths) > MAX_REFERENCES:
        raise UserError(f"Reference images takes {MAX_REFERENCES} at most. Remove one first.")
    part.clear(key)
    part.files[key] = paths


def add_start_image(state: FormState, path: str) -> None:
    """Adds one more start image, which makes a video of its own."""
    paths = state.files.setdefault("image", [])
    if len(paths) >= MAX_START_IMAGES:
        raise UserError(f"Start image takes {MAX_START_IMAGES} photos at most. Queue these, then add the rest.")
    paths.append(path)


def add_shot(state: FormState) -> Part:
    """Adds a shot at the end. The clip that the form describes so far becomes the first."""
    if len(state.shots) >= MAX_SHOTS:
        raise UserError(f"A clip has {MAX_SHOTS} shots at most. Make several clips.")
    state.shots += [Part(id=state.new_id()) for _ in range(1 if state.shots else 2)]
    return state.shots[-1]


def move_shot(state: FormState, shot: Part, places: int) -> None:
    index = state.shots.index(shot)
    state.shots.insert(max(index + places, 0), state.shots.pop(index))


def add_lora(state: FormState, part: Part) -> LoraRow:
    if len(part.loras) >= MAX_LORAS:
        raise UserError(f"A job takes {MAX_LORAS} LoRAs at most. Remove one first.")
    part.loras.append(LoraRow(id=state.new_id()))
    return part.loras[-1]


def _rows(app: AppState, state: FormState, loras: Sequence[Lora]) -> list[LoraRow]:
    listed = listed_loras(app.settings) if loras else {}
    rows = []
    for lora in loras:
        strength = as_text("strength", lora.model_dump(mode="json")["strength"])
        row = LoraRow(id=state.new_id(), name=lora.path, strength=strength, expert=lora.expert or "")
        if name := listed_name(lora, listed, app.settings.downloads):
            row.name = name
        else:
            row.repo, row.bytes = lora.repo, lora.bytes
        rows.append(row)
    return rows
