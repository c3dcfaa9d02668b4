"""Which model a task means: a stock one, or a finetune with its own weights, LoRAs and defaults."""

import reprlib
from dataclasses import dataclass, field, replace
from typing import Any

from reelwright.job.documents import blaming, read_document
from reelwright.wangp.architectures import ARCHITECTURES, BY_FILE_NAME, COUNTERPARTS, VARIANTS, Architecture
from reelwright.wangp.places import Places, local_name
from reelwright.wangp.report import ImportReport
from shared.errors import UserError

_MOST_HOPS = 10
_OTHER_PARTS = {"modules": "extra weights", "text_encoder_URLs": "text encoder", "VAE_URLs": "VAE"}


@dataclass(frozen=True)
class Choice:
    architecture: Architecture
    model: str | None  # for the job; None where the file is only laid over a form, as a profile or an .lset is
    defaults: dict[str, Any]
    loras: list[Any] = field(default_factory=list)  # built in, ahead of the user's
    multipliers: Any = ""


def choose_model(settings: dict[str, Any], places: Places, asked: str | None, report: ImportReport) -> Choice:
    """`asked` is the model that the user named beside the file."""
    if isinstance(settings.get("model"), dict):
        return _finetune(settings, places, report)
    name, base, file = (str(settings.get(key) or "") for key in ("model_type", "base_model_type", "model_filename"))
    if stock := _spelt(name):
        report.applied("model_type")
        return _stock(stock)
    if name and (definition := _definition(name, places)):
        return _finetune(definition, places, report)
    by_file = next((id for part, id in BY_FILE_NAME.items() if part.lower() in file.lower()), "")
    if not name and (stock := _spelt(base) or by_file):
        report.changed("model_type", f'none is named, so {"its base" if base else "the file name"} gave "{stock}".')
        return _stock(stock)
    if not (name or base or file):
        return _unnamed(settings, asked, report)
    architecture, defaults = VARIANTS.get(name) or (_spelt(base), {})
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


def _spelt(name: str) -> str:
    return next((id for id in ARCHITECTURES if id.lower() == name.strip().lower()), "")


def _not_wan(name: str) -> UserError:
    return UserError(
        f"{reprlib.repr(name)} is not a Wan model that Reelwright runs, and no other is put in its place. "
        f"It reads settings for: {', '.join(ARCHITECTURES)}."
    )


def _stock(name: str) -> Choice:
    architecture = ARCHITECTURES[name]
    return Choice(architecture, architecture.model, architecture.defaults | architecture.stock)


def _unnamed(settings: dict[str, Any], asked: str | None, report: ImportReport) -> Choice:
    has_phases = ";" in str(settings.get("loras_multipliers")) or settings.get("guidance_phases") in (2, 3)
    known = (id for id, architecture in ARCHITECTURES.items() if architecture.model == (asked or "").lower())
    if not asked:
        report.changed("model_type", "the file names no model. Choose one, as with --model.")
    return replace(_stock(next(known, "t2v_2_2" if has_phases else "t2v")), model=None)


def _definition(name: str, places: Places) -> dict[str, Any] | None:
    if not (path := places.find(f"{name}.json", "finetunes", "defaults")):
        return None
    with blaming(path):
        document = read_document(path)
    return document if isinstance(document, dict) and isinstance(document.get("model"), dict) else None


def _finetune(definition: dict[str, Any], places: Places, report: ImportReport) -> Choice:
    model = definition["model"]
    if not (name := _spelt(str(model.get("architecture")))):
        raise _not_wan(str(model.get("architecture")))
    architecture = ARCHITECTURES[name]
    weights, low = (_followed(model, key, places) for key in ("URLs", "URLs2"))
    if architecture.is_vace and weights in ("t2v", "t2v_1.3B"):
        weights = name
    if isinstance(weights, str) and _spelt(weights) and (not low or low == weights):
        id = ARCHITECTURES[_spelt(weights)].model
        report.applied("model.URLs")
    else:
        id = _weights(str(model.get("name", name)), _as_list(weights), architecture, places, "model.URLs", report)
    for key, part in _OTHER_PARTS.items():
        if model.get(key) and not (key == "modules" and architecture.is_vace and model[key] == [name]):
            report.unsupported(f"model.{key}", f"the job runs without the finetune's own {part}.")
    defaults = architecture.defaults | {key: value for key, value in definition.items() if key != "model"}
    multipliers = _followed(model, "loras_multipliers", places) or ""
    return Choice(architecture, id, defaults, _as_list(_followed(model, "loras", places)), multipliers)


def _followed(model: dict[str, Any], key: str, places: Places) -> Any:
    """A string in place of a list means that key of another model."""
    value = model.get(key)
    for _ in range(_MOST_HOPS):
        if not isinstance(value, str) or _spelt(value) or not (other := _definition(value, places)):
            break
        value = other["model"].get(key)
    return value


def _weights(
    name: str, files: list[Any], architecture: Architecture, places: Places, key: str, report: ImportReport
) -> str:
    """A job's `model` names one file, which serves neither two experts nor VACE's separate module."""
    found = next((path for file in files if file and (path := places.find(str(file), "ckpts"))), None)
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
    return value if isinstance(value, list) else [value] if value else []
