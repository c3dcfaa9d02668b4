"""Finds the model that a job names: by its id, or as a folder, a transformer file or a definition's file."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from models.family import Family, Files, Spec
from models.registry import FAMILIES
from reelwright.catalogue.choice import Chooser, Chosen
from reelwright.catalogue.control_weights import download_extractors
from reelwright.catalogue.definition import Definition, definition_files, read_definition
from reelwright.catalogue.expert_pair import ALONE
from reelwright.catalogue.identify import identify_path, with_low_expert
from reelwright.catalogue.library import Library, open_library
from reelwright.catalogue.licence import require_accepted
from reelwright.catalogue.spec import spec_of
from reelwright.job.schema import suggest
from reelwright.job.settings import Settings
from shared.errors import UserError
from shared.files import exists
from shared.folders import user_path
from shared.memo import recall, remembered
from shared.monitor import Monitor
from shared.weights.hub import HubError, HubSource, check_or_repair, download, readable_size, room_warning

DEMO = "demo"
STANDARD = "wan2.1-t2v-1.3b"


@dataclass(frozen=True)
class Model:
    """A model's shape, its defaults and its files, some of which may still have to be downloaded."""

    id: str  # a catalogue id, or an absolute path
    spec: Spec
    definition: Definition
    folders: tuple[str, ...]  # searched before anything is downloaded
    downloads: Path
    notices: tuple[str, ...] = ()  # what was assumed about a user's folder or file
    low: str | None = None  # the job's `model_low`
    accepted_licences: tuple[str, ...] = ()
    # What the rest of a job adds:
    attention: str | None = None  # some modes need parts of their own
    precision: str | None = None
    accepts_quantised: bool = True  # use a quantised file on disk, rather than download a more precise one
    loras: tuple[HubSource, ...] = ()  # the job's LoRAs that come from the hub
    extractors: tuple[HubSource, ...] = ()  # the networks that prepare its control video and references, likewise

    @property
    def family(self) -> Family:
        return FAMILIES[self.definition.family]

    @property
    def fps(self) -> int:
        return self.definition.fps

    @property
    def vocabulary(self) -> tuple[str, ...] | None:
        return self.definition.vocabulary

    @property
    def locations(self) -> Files:
        """Where each part is, or will be once downloaded."""
        return {part: self._chosen[part].path for part in self.family.parts if part in self._chosen}

    @property
    def identity(self) -> tuple[object, ...]:
        """Everything that decides which files it uses, as a cache key."""
        places = self.folders, self.downloads
        return self.id, self.low, *places, self.precision, self.accepts_quantised, self._unused_parts, self.extractors

    def require_licence(self) -> None:
        """Raises `UserError` if the model has a licence that the user must accept, and has not."""
        require_accepted(self.spec.traits.licence, self.accepted_licences)

    def for_precision(self, precision: str) -> "Model":
        """The same model, with the files that suit this precision and need the smallest download."""
        return replace(self, precision=precision)

    def missing_sources(self) -> list[HubSource]:
        """The parts, LoRAs and extractors that are still to be downloaded."""
        sources = [*(chosen.source for chosen in self._chosen.values()), *self.loras, *self.extractors]
        return [source for source in dict.fromkeys(sources) if source and not source.is_on_disk(self.downloads)]

    def download_bytes(self) -> int:
        return sum(source.bytes_to_fetch(self.downloads) for source in self.missing_sources())

    def download_notice(self) -> str | None:
        """What the job would download, and which files on disk spare it a download or fail to."""
        notices = list(dict.fromkeys(notice for chosen in self._chosen.values() for notice in chosen.notices))
        if size := self.download_bytes():
            notices.insert(0, f'{self.id} needs a download of about {readable_size(size)} into "{self.downloads}".')
            if warning := room_warning(self.missing_sources(), self.downloads):
                notices.insert(1, warning)
            if repos := dict.fromkeys(each.repo for each in self.extractors if not each.is_on_disk(self.downloads)):
                notices.insert(1, f"That counts {' and '.join(repos)}, to prepare the job's inputs.")
            notices += self._library.problems
        return " ".join(notices) or None

    def files(self, monitor: Monitor) -> Files:
        """Downloads what is missing, after saying how much that is. Then checks every part, and returns their paths."""
        self.require_licence()
        if notice := self.download_notice():
            monitor.notice(notice)
        if missing := self.missing_sources():
            with monitor.timed("download"):
                if extractors := [source for source in missing if source in self.extractors]:
                    download_extractors(extractors, self.downloads, monitor)
                if others := self.missing_sources():
                    _download(others, self.downloads, monitor)
        for part, chosen in self._chosen.items():
            check_or_repair(partial(self.spec.check_part, part, chosen.path), chosen.source, self.downloads, monitor)
        for lora in self.loras:
            for notice in self.spec.inspect_lora(lora.location(self.downloads), self.locations["transformer"]).notices:
                monitor.notice(notice)
        return self.locations

    @cached_property
    def _chosen(self) -> dict[str, Chosen]:
        return recall(self.identity, self._choose)

    def _choose(self) -> dict[str, Chosen]:
        """Picks one file or folder for each part."""
        chooser = Chooser(self.spec, self._library, self.downloads, self.precision, self.accepts_quantised)
        needed = {part: sources for part, sources in self.definition.sources.items() if part not in self._unused_parts}
        return {part: chooser.choose(part, sources) for part, sources in needed.items()}

    @property
    def _unused_parts(self) -> frozenset[str]:
        """The parts that only another attention mode than the job's needs."""
        by_mode = self.spec.traits.attention_parts
        return frozenset(part for mode, parts in by_mode.items() if mode != self.attention for part in parts)

    @cached_property
    def _library(self) -> Library:
        return open_library(self.folders, self.downloads)


def default_model(device: str) -> str:
    """The id of the model for a job that names none."""
    return DEMO if device == "cpu" else STANDARD


@remembered
def find_model(name: str, settings: Settings | None = None, low: str | None = None) -> Model:
    """The model with this id, path or name, with its local files checked. `low` is the job's `model_low`."""
    settings = settings or Settings()
    known = definition_files()
    library = open_library(settings.model_folders, settings.downloads)
    if low and low.lower() not in (ALONE, *known):
        low = str(_locate(low, library) or low)
    if name.lower() in known:
        found = with_low_expert(name.lower(), read_definition(known[name.lower()]), low)
    elif not (path := _locate(name, library)):
        advice = library.suggest_checkpoint(name) or suggest(name, known)
        raise UserError(f'model "{name}" is not a known id, a folder or a file, nor in a model folder. {advice}')
    elif path.suffix.lower() == ".json":
        found = with_low_expert(str(path), read_definition(path), low)
    else:
        found = identify_path(path, low)
    id, definition, low, notices = found
    spec = spec_of(definition)
    spec.check_definition(id, definition.sources)
    model = Model(
        id, spec, definition, settings.model_folders, settings.downloads, notices, low, settings.accept_licences
    )
    for part, sources in definition.sources.items():
        if all(source.is_local for source in sources) and part in model.locations:
            spec.check_part(part, model.locations[part])
    if not definition.sources["vae"][0].is_local:
        return model
    # The user's own VAE may have other strides than the definition assumes.
    size_multiple, frame_multiple = spec.multiples(model.locations["vae"])
    multiples = {"size_multiple": size_multiple, "frame_multiple": frame_multiple}
    return replace(model, definition=definition.model_copy(update=multiples))


def _locate(name: str, library: Library) -> Path | None:
    """The file or folder that a path, or the name of a checkpoint in the model folders, means."""
    path = user_path(name)
    return path if exists(path) else library.find_checkpoint(name)


def _download(sources: list[HubSource], folder: Path, monitor: Monitor) -> None:
    try:
        download(sources, folder, monitor)
    except HubError as error:
        raise UserError(
            f"{error} Try again: it goes on where it stopped. Or use files that you have, with --model-folder or "
            f"--model FOLDER, or try --model {DEMO}, which needs no download."
        ) from error
