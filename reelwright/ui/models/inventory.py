"""What is on disk, in the user's folders or still to fetch, for each model, preset and helper network."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from models.family import LORA, Licence
from reelwright.catalogue.definition import definition_files
from reelwright.catalogue.downloads import hub_sources, removable_bytes
from reelwright.catalogue.finding_words import describe_passed_over
from reelwright.catalogue.findings import Finding, findings_in
from reelwright.catalogue.library import open_library
from reelwright.catalogue.licence import LicenceNotAccepted
from reelwright.catalogue.local_files import scan
from reelwright.catalogue.model import Model, find_model
from reelwright.catalogue.networks import NETWORKS
from reelwright.job.files import preset_files, read_preset
from reelwright.job.options import Job
from reelwright.job.settings import Settings
from reelwright.plan.machine import Machine
from reelwright.prefetch import Needs, needs_of
from reelwright.ui.presets import is_own_preset
from shared.errors import UserError
from shared.files import is_dir
from shared.folders import user_path
from shared.memo import remembering
from shared.weights.hub import total_size

Kind = Literal["model", "preset", "network"]


@dataclass(frozen=True)
class Part:
    """One file or folder of weights that an item uses."""

    role: str
    path: Path
    state: Literal["downloaded", "found", "to fetch"]
    bytes: int  # on disk, or else still to fetch


@dataclass(frozen=True)
class Item:
    """A model, a preset or a helper network."""

    kind: Kind
    name: str
    title: str
    parts: list[Part] = field(default_factory=list)
    removable: int = 0  # the bytes that removing its downloads frees
    licence: Licence | None = None  # one that is still to be accepted
    is_own_preset: bool = False
    error: str | None = None

    @property
    def to_fetch(self) -> int:
        return sum(part.bytes for part in self.parts if part.state == "to fetch")

    @property
    def is_complete(self) -> bool:
        return not self.error and all(part.state != "to fetch" for part in self.parts)


@dataclass(frozen=True)
class Folder:
    """A model folder of the settings, and what was found through it."""

    path: str
    exists: bool
    checkpoints: int
    loras: int
    other_parts: int


@dataclass(frozen=True)
class Inventory:
    """All that the Models tab lists, at one moment."""

    items: list[Item]
    folders: list[Folder]
    findings: list[Finding]  # the user's own files
    passed_over: list[str]


def take_inventory(settings: Settings, machine: Machine) -> Inventory:
    """Searches the folders once. It needs no network."""
    with remembering():
        models: dict[str, Model] = {}
        for id in definition_files():
            with suppress(UserError):  # its item shows the error
                models[id] = find_model(id, settings)
        items = [
            *(_item("model", id, settings, machine) for id in definition_files()),
            *(_item("preset", name, settings, machine) for name in _listed_presets()),
            *(_item("network", name, settings, machine) for name in NETWORKS),
        ]
        library = open_library(settings.model_folders, settings.downloads)
        in_folders = set(scan(settings.model_folders).weights)
        findings = [
            finding
            for finding in findings_in(library, models)
            if finding.entry.path in in_folders and finding.contents is finding.entry.contents[0]
        ]
        unusable = describe_passed_over([entry for entry in library.entries if entry.path in in_folders])
        folders = [_folder(path, findings) for path in settings.model_folders]
        return Inventory(items, folders, findings, [*library.problems, *unusable])


def _listed_presets() -> list[str]:
    """The user's own presets, and the bundled ones that have something to download."""
    return [name for name in preset_files() if is_own_preset(name) or read_preset(name)[0].loras]


def _item(kind: Kind, name: str, settings: Settings, machine: Machine) -> Item:
    is_own = kind == "preset" and is_own_preset(name)
    try:
        needs = _needs_if_accepted(name, settings, machine)
        title = _title(kind, name, needs)
        removable = removable_bytes(name, settings)
    except UserError as error:
        return Item(kind, name, name, is_own_preset=is_own, error=str(error))
    licence = needs.model.spec.traits.licence if needs.model else None
    if licence and licence.id in settings.accept_licences:
        licence = None
    return Item(kind, name, title, _parts(needs), removable, licence, is_own)


def _needs_if_accepted(name: str, settings: Settings, machine: Machine) -> Needs:
    """Sizes are shown before a licence is accepted. A download works its needs out again, under the true settings."""
    try:
        return needs_of(name, Job(), settings, machine)
    except LicenceNotAccepted as refusal:
        return needs_of(name, Job(), settings.changed(accept_licences=refusal.licence.id), machine)


def _title(kind: Kind, name: str, needs: Needs) -> str:
    if kind == "preset":
        return read_preset(name)[1] or name
    return needs.model.definition.name if needs.model else NETWORKS[name].title


def _parts(needs: Needs) -> list[Part]:
    root = needs.root
    places = [("network", source.location(root)) for source in needs.networks]
    sources = list(needs.networks)
    if model := needs.model:
        places[:0] = [*model.locations.items(), *(("LoRA", source.location(root)) for source in model.loras)]
        sources += [*hub_sources(model.definition), *model.loras]
    missing = {source.location(root): size for source, size in needs.missing().items()}
    downloads = {source.location(root) for source in sources}

    def part(role: str, path: Path) -> Part:
        role = role.replace("_low", ", low noise").replace("_", " ")
        if path in missing:
            return Part(role, path, "to fetch", missing[path])
        size = total_size(path.iterdir() if is_dir(path) else [path])
        return Part(role, path, "downloaded" if path in downloads else "found", size)

    return [part(role, path) for role, path in places]


def _folder(path: str, findings: list[Finding]) -> Folder:
    reached = set(scan((path,)).weights) - set(scan(()).weights)  # every search includes our own LoRA folder
    parts = Counter(finding.contents.part for finding in findings if finding.entry.path in reached)
    checkpoints, loras = parts.pop("transformer", 0), parts.pop(LORA, 0)
    return Folder(path, is_dir(user_path(path)), checkpoints, loras, parts.total())
