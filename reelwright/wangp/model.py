"""Which model a task means. It may be named in the task, in the name of its file, or by the file's folder."""

import re
import reprlib
from dataclasses import replace
from pathlib import Path
from typing import Any

from reelwright.catalogue.expert_files import is_clear
from reelwright.catalogue.model import STANDARD
from reelwright.job.files import asked_for
from reelwright.job.options import Job
from reelwright.wangp.architectures import (
    ARCHITECTURES,
    BY_FILE_NAME,
    COUNTERPARTS,
    PROFILE_FOLDERS,
    VARIANTS,
    architecture_named,
)
from reelwright.wangp.finetunes import (
    NO_DEFINITION,
    Choice,
    Definition,
    as_list,
    find_definition,
    read_finetune,
    refused,
    stock_choice,
    stock_with,
    with_weights,
)
from reelwright.wangp.places import Places, local_name
from reelwright.wangp.report import ImportReport
from shared.errors import UserError

# WanGP saves each model's settings as <model_type>_settings.json. A copy may add " (1)" or the like.
_SETTINGS_FILE = re.compile(r"(.+)_settings(?![a-z]).*\.json", re.IGNORECASE)


def choose_model(task: dict[str, Any], file: Path, places: Places, given: Job, report: ImportReport) -> Choice:
    """Finds the model of a task that was read from `file`. `given` holds the user's own options."""
    if isinstance(task.get("model"), dict):
        # A definition's file name is its model type, and only a finetune's is merged over a default.
        is_complete = "architecture" in task["model"] and file.parent.name.lower() != "finetunes"
        definition = task if is_complete else find_definition(file.stem, places, task) or task
        return _defined(definition, places, given, report)
    name = str(task.get("model_type") or "").strip() or _named_by_file(task, file, places, given)
    if name and (definition_of_name := find_definition(name, places)):
        return _defined(definition_of_name, places, given, report)
    if name:
        return _undefined(name, task, places, given, report)
    base = str(task.get("base_model_type") or "")
    weights = str(task.get("model_filename") or "")
    if not (base or weights):
        return _unnamed(task, file, given, report)
    # Old settings have no `model_type`. The weights' name comes first: only it tells 480p from 720p, or a finetune.
    by_weights = next((id for part, id in BY_FILE_NAME.items() if part.lower() in weights.lower()), "")
    if weights and not by_weights:
        return _undefined(weights, task, places, given, report)
    stock = architecture_named(base)
    if base and not stock:
        raise _not_ours(base)
    if not stock or (by_weights and not ARCHITECTURES[stock].is_vace):
        stock = by_weights
    report.changed("model_type", f'none is named, so {"the file name" if weights else "its base"} gave "{stock}".')
    return stock_choice(stock)


def _named_by_file(task: dict[str, Any], file: Path, places: Places, given: Job) -> str:
    """The model type in a file name such as i2v_2_2_settings.json, or "" if there is none."""
    match = _SETTINGS_FILE.fullmatch(file.name)
    if not match:
        return ""
    name = match[1]
    is_known = name in VARIANTS or find_definition(name, places)
    # A user may have called any file my_settings.json. Then its contents, or --model, say which model is meant.
    has_other_clue = given.model or task.get("base_model_type") or task.get("model_filename")
    if is_known or file.absolute().parent.name.lower() == "settings":
        return name
    if not has_other_clue:
        raise UserError(f"{_not_ours(name)} If the file's name does not mean a model, choose one with --model.")
    return ""


def _not_ours(name: str) -> UserError:
    return UserError(
        f"{reprlib.repr(name)} is not a Wan model that Reelwright runs, and no other is put in its place. "
        f"It reads settings for {', '.join(ARCHITECTURES)}, and for their finetunes if --model-folder names "
        "WanGP's folder."
    )


def _defined(definition: Definition, places: Places, given: Job, report: ImportReport) -> Choice:
    """The model of a definition."""
    model = definition["model"]
    stated = str(model.get("architecture"))
    # Fun VACE has two whole experts. With `modules`, this architecture is Wan 2.2 with Wan 2.1's VACE module.
    if stated == "vace_14B_2_2" and model.get("URLs2") and not model.get("modules"):
        stated = "vace_fun_14B_2_2"
    if not (name := architecture_named(stated)):
        raise _not_ours(stated)
    report.applied("model_type")
    return read_finetune(definition, ARCHITECTURES[name], places, bool(given.model), report)


def _undefined(name: str, task: dict[str, Any], places: Places, given: Job, report: ImportReport) -> Choice:
    """A finetune whose definition is not at hand. A video's settings still name its weights and its LoRAs."""
    base, defaults = VARIANTS.get(name) or (architecture_named(str(task.get("base_model_type"))), {})
    if not base:
        raise _not_ours(name)
    choice = stock_choice(base)
    choice = replace(choice, defaults=choice.defaults | defaults)
    if ours := COUNTERPARTS.get(name):
        report.changed("model_type", f'"{name}" became {ours}, which has the same distillation in its weights.')
        return replace(choice, model=ours)
    loras = as_list(task.get("transformer_loras_filenames"))
    if loras:
        choice = replace(choice, loras=loras, multipliers=task.get("transformer_loras_multipliers") or "")
    if given.model:
        return choice
    weights = [str(file) for file in as_list(task.get("model_filename"))]
    # Only the high-noise expert's file is recorded. The catalogue finds its partner, if its name is clear.
    stock_low = [[f"{stem}.safetensors"] for stem in choice.architecture.weights[1:]]
    stock = stock_with([weights, *stock_low], choice.architecture)
    if stock and loras:  # without them, nothing here says how it differs from its base
        report.applied("model_type")
        return replace(choice, architecture=stock, model=stock.model)
    has_all_experts = choice.experts == 1 or all(is_clear(Path(local_name(file))) for file in weights)
    if not stock and has_all_experts:
        return with_weights(choice, name, [weights], places, "model_type", report)
    return refused(choice, name, NO_DEFINITION, report)


def _unnamed(task: dict[str, Any], file: Path, given: Job, report: ImportReport) -> Choice:
    """For a file that names no model: assumes the architecture of the user's model, or else guesses by the phases."""
    suited = _profile_models(file)
    asked = asked_for(given).get("model", "").lower()
    known = next((id for id, architecture in ARCHITECTURES.items() if architecture.model == asked), "")
    advice = " or ".join(ARCHITECTURES[id].model for id in suited)
    if suited and known and known not in suited:
        report.changed("model_type", f"the profile was made for {advice}, not for {asked}.")
    has_phases = ";" in str(task.get("loras_multipliers")) or task.get("guidance_phases") in (2, 3)
    suits_default = any(ARCHITECTURES[id].model == STANDARD for id in suited) if suited else not has_phases
    if not (asked or suits_default):
        report.errors.append(f"The file names no model. Choose one, as with --model{advice and ' ' + advice}.")
    return replace(stock_choice(known or ("t2v_2_2" if has_phases else "t2v")), model=None, is_named=False)


def _profile_models(file: Path) -> tuple[str, ...]:
    """The model types that a file in profiles/<family>/ was made for. Refuses the profiles of other families."""
    folder = file.absolute().parent
    if folder.parent.name.lower() != "profiles":
        return ()
    if folder.name.lower() not in PROFILE_FOLDERS:
        raise _not_ours(folder.name)
    return PROFILE_FOLDERS[folder.name.lower()]
