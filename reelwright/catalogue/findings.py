"""Says what each file in the library is to the known models, for the `models` command."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from models.family import LORA, Contents
from reelwright.catalogue.expert_files import named_expert
from reelwright.catalogue.index import Entry
from reelwright.catalogue.library import Library, model_path
from reelwright.catalogue.lora_copies import other_names
from reelwright.catalogue.model import Model
from reelwright.catalogue.published_names import plain_name
from reelwright.job.files import preset_files, read_preset
from shared.errors import UserError


@dataclass(frozen=True)
class Finding:
    """One part that a file holds."""

    entry: Entry
    contents: Contents
    name: str  # for a transformer or a LoRA, what a job can call it
    expert: str | None  # "high" or "low", by its name
    fits: tuple[str, ...]  # the ids of the models whose shapes it has
    published_for: tuple[str, ...]  # those of them whose own file it is, by its name
    presets: tuple[str, ...]  # those whose LoRA it is


def findings_in(library: Library, models: Mapping[str, Model]) -> list[Finding]:
    """A finding for each usable file, in the order of the search."""
    variants = {
        (id, part): model.spec.variant(part)
        for id, model in models.items()
        for part in (*model.definition.sources, LORA)
    }
    named = {
        (id, part): {path for source in sources for path in library.named_as(source)}
        for id, model in models.items()
        for part, sources in model.definition.sources.items()
    }
    lora_names = {path: name for name, path in library.loras.items()}
    presets = list(_presets_by_lora_name())

    def finding(entry: Entry, contents: Contents) -> Finding:
        path = entry.path
        has_experts = contents.part in ("transformer", LORA)
        expert = named_expert(path.with_name(library.names[path])) if has_experts else None
        fitting = [
            (id, part)
            for (id, part), variant in variants.items()
            if variant == contents.variant and part.startswith(contents.part)
        ]
        if contents.part == LORA:
            suited = [id for id, _ in fitting if not expert or models[id].definition.has_two_experts]
            own_presets = [preset for preset, names in presets if _is_named(path, names)]
            name = lora_names.get(path, str(path))
            return Finding(entry, contents, name, expert, tuple(suited), (), tuple(own_presets))
        published_for = [id for id, part in fitting if path in named[id, part]]
        fits = tuple(dict.fromkeys(id for id, _ in fitting))
        return Finding(entry, contents, model_path(path).name, expert, fits, tuple(published_for), ())

    return [finding(entry, contents) for entry in library.entries for contents in entry.contents]


def _presets_by_lora_name() -> Iterator[tuple[str, set[str]]]:
    """Each preset, and the names that copies of its hub LoRAs may have."""
    for preset in preset_files():
        with suppress(UserError):  # the `presets` command reports it
            loras = read_preset(preset)[0].loras or ()
            yield preset, {name for lora in loras if lora.repo for name in other_names(lora)}


def _is_named(file: Path, names: set[str]) -> bool:
    return plain_name(file.stem) in names or plain_name(file.parent.name + file.stem) in names
