"""Which model a task means: a stock one, or a finetune with its own weights, LoRAs and defaults."""

import reprlib
from dataclasses import dataclass, field, replace
from typing import Any

from reelwright.job.documents import blaming, read_document
from reelwright.wangp.architectures import ARCHITECTURES, BY_FILE_NAME, COUNTERPARTS, VARIANTS, Architecture
from reelwright.wangp.places import Places, local_name
from reelwright.wangp.report import ImportReport
from shared.errors import UserError

_MOST_REFERENCES = 10  # from one finetune's definition to another; this ends any loop
_OTHER_PARTS = {"modules": "extra weights", "text_encoder_URLs": "text encoder", "VAE_URLs": "VAE"}


@dataclass(frozen=True)
class Choice:
    """The model that a task will run on, and the settings that come with it."""

    architecture: Architecture
    model: str | None  # the job's `model`; None if the file names none, as with a profile or an .lset
    defaults: dict[str, Any]
    loras: list[Any] = field(default_factory=list)  # a finetune's own, which come before the user's
    multipliers: Any = ""


def choose_model(settings: dict[str, Any], places: Places, asked: str | None, report: ImportReport) -> Choice:
    """Finds the task's model. `asked` is the model that the user chose, as with --model."""
    if isinstance(settings.get("model"), dict):
        return _finetune(settings, places, report)
    name = str(settings.get("model_type") or "")
    base = str(settings.get("base_model_type") or "")
    file = str(settings.get("model_filename") or "")
    if stock := _architecture_named(name):
        report.applied("model_type")
        return _stock(stock)
    if name and (definition := _definition(name, places)):
        return _finetune(definition, places, report)
    by_file = next((id for part, id in BY_FILE_NAME.items() if part.lower() in file.lower()), "")
    if not name and (stock := _architecture_named(base) or by_file):
        report.changed("model_type", f'none is named, so {"its base" if base else "the file name"} gave "{stock}".')
        return _stock(stock)
    if not (name or base or file):
        return _unnamed(settings, asked, report)
    # A finetune whose definition is not at hand.
    architecture, defaults = VARIANTS.get(name) or (_architecture_named(base), {})
    if not architecture:
        raise _not_wan(name or base or file)
    choice = _stock(architecture)
    if ours := COUNTERPARTS.get(name):
        report.changed("model_type", f'"{name}" became {ours}, which has the same distillation in its weights.')
        return replace(choice, model=ours, defaults=choice.defaults | defaults)
    return replace(
        choice,
        model=_weights(name, [file], choice.architecture, places, "model_type", report),
        defaults=choice.defaults | defaults,
        loras=_as_list(settings.get("transformer_loras_filenames")),
        multipliers=settings.get("transformer_loras_multipliers") or "",
    )


def _architecture_named(name: str) -> str:
    """The key of `ARCHITECTURES` that a name means in any case, or "" if there is none."""
    return next((id for id in ARCHITECTURES if id.lower() == name.strip().lower()), "")


def _not_wan(name: str) -> UserError:
    return UserError(
        f"{reprlib.repr(name)} is not a Wan model that Reelwright runs, and no other is put in its place. "
        f"It reads settings for: {', '.join(ARCHITECTURES)}."
    )


def _stock(name: str) -> Choice:
    """The `Choice` for one of WanGP's stock models, with its default settings."""
    architecture = ARCHITECTURES[name]
    return Choice(architecture, architecture.model, architecture.defaults | architecture.stock_defaults)


def _unnamed(settings: dict[str, Any], asked: str | None, report: ImportReport) -> Choice:
    """For a file that names no model: assumes the architecture of the user's model, or else guesses by the phases."""
    has_phases = ";" in str(settings.get("loras_multipliers")) or settings.get("guidance_phases") in (2, 3)
    known = (id for id, architecture in ARCHITECTURES.items() if architecture.model == (asked or "").lower())
    if not asked:
        report.changed("model_type", "the file names no model. Choose one, as with --model.")
    return replace(_stock(next(known, "t2v_2_2" if has_phases else "t2v")), model=None)


def _definition(name: str, places: Places) -> dict[str, Any] | None:
    """WanGP's definition of a finetune, if it is found in the installation."""
    if not (path := places.find(f"{name}.json", "finetunes", "defaults")):
        return None
    with blaming(path):
        document = read_document(path)
    return document if isinstance(document, dict) and isinstance(document.get("model"), dict) else None


def _finetune(definition: dict[str, Any], places: Places, report: ImportReport) -> Choice:
    """The model that one of WanGP's finetune definitions describes."""
    model = definition["model"]
    if not (name := _architecture_named(str(model.get("architecture")))):
        raise _not_wan(str(model.get("architecture")))
    architecture = ARCHITECTURES[name]
    weights = _resolved_value(model, "URLs", places)
    low = _resolved_value(model, "URLs2", places)  # the low-noise expert's weights
    if architecture.is_vace and weights in ("t2v", "t2v_1.3B"):
        weights = name  # WanGP builds VACE from a text-to-video model and a module, which our one file includes
    if isinstance(weights, str) and _architecture_named(weights) and (not low or low == weights):
        id = ARCHITECTURES[_architecture_named(weights)].model
        report.applied("model.URLs")
    else:
        id = _weights(str(model.get("name", name)), _as_list(weights), architecture, places, "model.URLs", report)
    for key, part in _OTHER_PARTS.items():
        is_stock_vace_module = key == "modules" and architecture.is_vace and model.get(key) == [name]
        if model.get(key) and not is_stock_vace_module:
            report.unsupported(f"model.{key}", f"the job runs without the finetune's own {part}.")
    defaults = architecture.defaults | {key: value for key, value in definition.items() if key != "model"}
    multipliers = _resolved_value(model, "loras_multipliers", places) or ""
    return Choice(architecture, id, defaults, _as_list(_resolved_value(model, "loras", places)), multipliers)


def _resolved_value(model: dict[str, Any], key: str, places: Places) -> Any:
    """A key's value in a finetune's definition. A string in place of a list refers to that key of another model."""
    value = model.get(key)
    for _ in range(_MOST_REFERENCES):
        is_reference = isinstance(value, str) and not _architecture_named(value)
        other = _definition(str(value), places) if is_reference else None
        if not other:
            break
        value = other["model"].get(key)
    return value


def _weights(
    name: str, files: list[Any], architecture: Architecture, places: Places, key: str, report: ImportReport
) -> str:
    """The job's `model` for a finetune: its file if that is found, or else its base, with a notice.

    A job names only one file, which is not enough for two experts, or for VACE with its separate module.
    """
    paths = (places.find(str(file), "ckpts") for file in files if file)
    found = next(filter(None, paths), None)
    if found and architecture.experts == 1 and not architecture.is_vace:
        report.applied(key)
        return str(found)
    wanted = f' ("{local_name(str(files[0]))}")' if files and files[0] else ""
    why = "cannot be given as one file" if found else "are missing"
    report.changed(
        key,
        f'the weights of the finetune "{name}"{wanted} {why}, so its base, {architecture.model}, is used. '
        "Give the finetune with --model.",
    )
    return architecture.model


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, list):
        return value
    return [value] if value else []
