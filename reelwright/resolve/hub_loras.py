"""Checks a hub LoRA against a job's model before it is downloaded, by the model of the preset that lists it."""

from contextlib import suppress

from reelwright.catalogue.definition import Definition, definition_files, read_definition
from reelwright.catalogue.model import Model
from reelwright.catalogue.spec import spec_of
from reelwright.job.files import preset_files, read_preset
from reelwright.job.lora import Lora
from shared.errors import UserError
from shared.memo import remembered


def check_made_for(lora: Lora, model: Model, is_on_disk: bool) -> list[str]:
    """Raises `UserError` if the LoRA is for a model of another size, and returns a notice if it is for another task.

    The size of a file that is on disk is left to its header.
    """
    listed = _listed_by_presets().get((lora.repo, lora.path))
    if not listed:
        return []
    preset, id, definition = listed
    if id == model.id:
        return []
    made_for, traits = spec_of(definition).traits, model.spec.traits
    size = (traits.layers, traits.heads * traits.head_width)
    if not is_on_disk and (made_for.layers, made_for.heads * made_for.head_width) != size:
        raise UserError(
            f'The LoRAs of preset "{preset}" are made for {id}, and do not fit {model.id}, which has another size. '
            f"Use --model {id}, or leave out the preset and its LoRAs."
        )
    if made_for.needs_first_frame == traits.needs_first_frame:
        return []
    task = "image" if made_for.needs_first_frame else "text"
    return [
        f'The LoRAs of preset "{preset}" are made for {id}, which is {task} to video, and {model.id} is not. '
        "They may give a poor video. `presets` lists those for other models."
    ]


@remembered
def _listed_by_presets() -> dict[tuple[str | None, str], tuple[str, str, Definition]]:
    """For each LoRA's repo and path: the first preset that lists it, and the id and definition of its model."""
    known = definition_files()
    listed: dict[tuple[str | None, str], tuple[str, str, Definition]] = {}
    for name in preset_files():
        with suppress(UserError):  # a damaged preset is reported when a job names it
            preset = read_preset(name)[0]
            id = (preset.model or "").lower()
            for lora in preset.loras or ():
                if lora.repo and id in known:
                    listed.setdefault((lora.repo, lora.path), (name, id, read_definition(known[id])))
    return listed
