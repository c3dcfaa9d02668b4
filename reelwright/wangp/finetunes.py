"""Reads WanGP's model definitions: which weights a model has, and which LoRAs and defaults come with it.

A finetune runs on its own weights or not at all. Its base would take the same settings and give another video.
"""

from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import Any

from reelwright.job.documents import blaming, read_document
from reelwright.wangp.architectures import ARCHITECTURES, Architecture, architecture_named, stock_files
from reelwright.wangp.places import Places, local_name
from reelwright.wangp.report import ImportReport

NO_DEFINITION = "has no definition at hand, which is looked for in WanGP's folder if --model-folder names that"
_MOST_REFERENCES = 10  # from one definition to another; this ends any loop
_EXPERT_KEYS = ("URLs", "URLs2")  # each lists one expert's file in several precisions
_OTHER_PARTS = {"text_encoder_URLs": "text encoder", "VAE_URLs": "VAE"}

Definition = dict[str, Any]  # "model" describes the weights, and every other key is a default setting


@dataclass(frozen=True)
class Choice:
    """The model that a task will run on, and the settings that come with it."""

    architecture: Architecture
    defaults: dict[str, Any]
    experts: int
    model: str | None = None  # the job's `model`, unless the user chose one
    model_low: str | None = None
    is_named: bool = True  # False if the file names no model, as with a profile or an .lset
    loras: list[Any] = field(default_factory=list)  # a finetune's own, which come before the user's
    multipliers: Any = ""


def stock_choice(name: str) -> Choice:
    """The `Choice` for one of WanGP's stock models, with its default settings."""
    architecture = ARCHITECTURES[name]
    defaults = architecture.defaults | architecture.stock_defaults
    return Choice(
        architecture,
        defaults,
        architecture.experts,
        architecture.model,
        loras=list(architecture.loras),
        multipliers=architecture.multipliers,
    )


def find_definition(name: str, places: Places, finetune: Definition | None = None) -> Definition | None:
    """The definition of a model type. As in WanGP, one in finetunes/ is merged over the default of the same name.

    `finetune` takes the place of the one in finetunes/.
    """
    finetune = finetune or _read(name, places, "finetunes")
    stock = architecture_named(name)
    default = _stock_definition(stock) if stock else _read(name, places, "defaults")
    if not (finetune and default):
        return finetune or default
    return default | finetune | {"model": default["model"] | finetune["model"]}


def _read(name: str, places: Places, folder: str) -> Definition | None:
    # A stock model's name is also a likely one for settings, so a file of that name counts only inside the folder.
    path = places.find(f"{folder}/{name}.json") if architecture_named(name) else places.find(f"{name}.json", folder)
    if not path:
        return None
    with blaming(path):
        document = read_document(path)
    return document if isinstance(document, dict) and isinstance(document.get("model"), dict) else None


def _stock_definition(name: str) -> Definition:
    """What WanGP's own definition of a stock model says, so that it need not be at hand."""
    architecture = ARCHITECTURES[name]
    model: dict[str, Any] = dict(zip(_EXPERT_KEYS, map(stock_files, architecture.weights), strict=False))
    if architecture.module:
        model["modules"] = [stock_files(architecture.module)]
    if architecture.loras:
        model |= {"loras": list(architecture.loras), "loras_multipliers": architecture.multipliers}
    return architecture.stock_defaults | {"model": model | {"architecture": name}}


def read_finetune(
    definition: Definition, architecture: Architecture, places: Places, is_replaced: bool, report: ImportReport
) -> Choice:
    """The model that a definition describes. `is_replaced` says that the user chose other weights, as with --model."""
    model = definition["model"]
    experts = [_files(model, "URLs", places)]
    if model.get("URLs2"):
        experts.append(_files(model, "URLs2", places))
    stock = stock_with(experts, architecture)
    settings = {key: value for key, value in definition.items() if key != "model"}
    choice = Choice(
        stock or architecture,
        architecture.defaults | {"guidance_phases": len(experts)} | settings,
        len(experts),
        loras=as_list(_resolved_value(model, "loras", places)),
        multipliers=_resolved_value(model, "loras_multipliers", places) or "",
    )
    if is_replaced:
        return choice
    for key, part in _OTHER_PARTS.items():
        if model.get(key):
            report.unsupported(f"model.{key}", f"the job runs without the finetune's own {part}.")
    name = str(model.get("name") or model["architecture"])
    if not _has_only_stock_modules(model, architecture, places):
        return refused(choice, name, "adds modules that Reelwright does not load", report)
    if stock:
        return replace(choice, model=stock.model)
    if len(experts) < architecture.experts:
        choice = replace(choice, model_low="none")
    return with_weights(choice, name, experts, places, "model.URLs", report)


def stock_with(experts: list[list[str]], architecture: Architecture) -> Architecture | None:
    """The stock model whose files these are, given each expert's alternatives. None if any is a finetune's."""
    for stock in ARCHITECTURES.values():
        is_alike = stock.conditioning == architecture.conditioning
        if is_alike and stock.experts == len(experts) and all(map(_are_stock, experts, stock.weights)):
            return stock
    return None


def with_weights(
    choice: Choice, name: str, experts: list[list[str]], places: Places, key: str, report: ImportReport
) -> Choice:
    """The choice with a finetune's own files, given each expert's alternatives."""
    if choice.architecture.module:
        return refused(choice, name, "needs its weights and VACE's module in one file", report)
    if not all(experts):
        return refused(choice, name, NO_DEFINITION, report)
    high, *low = (_weights_file(files, name, places, key, report) for files in experts)
    return replace(choice, model=high, model_low=low[0] if low else choice.model_low)


def refused(choice: Choice, name: str, why: str, report: ImportReport) -> Choice:
    """Stops the task's jobs from running, and returns the choice without a model."""
    report.errors.append(
        f'The finetune "{name[:100]}" {why}. Its base is not put in its place: give its own weights with --model, or '
        f"ask for the base with --model {choice.architecture.model}."
    )
    return replace(choice, model=None, model_low=None)


def _weights_file(files: list[str], name: str, places: Places, key: str, report: ImportReport) -> str:
    """The first of these files that is in ckpts/. Failing that, its name, which the catalogue finds or refuses."""
    for file in files:
        if found := places.find(file, "ckpts"):
            report.applied(key)
            return str(found)
    wanted = local_name(files[0])
    report.changed(
        key,
        f'the weights of the finetune "{name[:100]}" are not in ckpts/ and are not downloaded, so they are looked for '
        f'as "{wanted}". If they are elsewhere, give them with --model.',
    )
    return wanted


def _are_stock(files: list[str], stem: str) -> bool:
    names = {PurePosixPath(local_name(file)).name.lower() for file in files}
    return bool(names) and names <= {name.lower() for name in stock_files(stem)}


def _has_only_stock_modules(model: dict[str, Any], architecture: Architecture, places: Places) -> bool:
    """Whether the definition adds nothing but VACE's own module, which our VACE files include."""
    for module in as_list(_resolved_value(model, "modules", places)):
        # An entry is a list of alternatives, or the id of a model whose modules are reused.
        entries = _resolved_value({"modules": module}, "modules", places) if isinstance(module, str) else [module]
        names = [[str(file) for file in as_list(entry)] for entry in as_list(entries)]
        if not (architecture.module and names and all(_are_stock(files, architecture.module) for files in names)):
            return False
    return True


def _files(model: dict[str, Any], key: str, places: Places) -> list[str]:
    """One expert's alternative files. Empty if the definition refers to another that is not at hand."""
    value = _resolved_value(model, key, places)
    if isinstance(value, str) and not value.lower().endswith((".safetensors", ".sft", ".gguf")):
        return []
    return [str(file) for file in as_list(value) if file]


def _resolved_value(model: dict[str, Any], key: str, places: Places) -> Any:
    """A key's value in a definition. A string in place of a list refers to that key of another model."""
    value = model.get(key)
    for _ in range(_MOST_REFERENCES):
        other = find_definition(value, places) if isinstance(value, str) else None
        if not other:
            break
        value = other["model"].get(key)
    return value


def as_list(value: Any) -> list[Any]:
    if isinstance(value, list):
        return value
    return [value] if value else []
