"""Finds the model that a job names: by its id, or as a folder, a transformer file or a definition's file."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from models.family import Family, Files, Spec
from models.registry import FAMILIES
from reelwright.catalogue.definition import Definition, definition_files, read_definition
from reelwright.catalogue.identify import identify_path, with_low_expert
from reelwright.catalogue.local_files import owned_weights
from reelwright.catalogue.spec import fits, spec_of
from reelwright.catalogue.weight_sources import Chosen, choose
from reelwright.job.schema import suggest
from reelwright.job.settings import Settings
from shared.errors import UserError
from shared.files import exists
from shared.folders import user_path
from shared.memo import recall, remembered
from shared.monitor import Monitor
from shared.weights.hub import HubError, HubSource, download, readable_size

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
    # What the rest of a job adds:
    precision: str | None = None
    accepts_quantised: bool = True  # use a quantised file on disk, rather than download a more precise one
    loras: tuple[HubSource, ...] = ()  # the job's LoRAs that come from the hub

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
        return self.id, self.low, self.folders, self.downloads, self.precision, self.accepts_quantised

    def for_precision(self, precision: str) -> "Model":
        """The same model, with the files that suit this precision and need the smallest download."""
        return replace(self, precision=precision)

    def missing_sources(self) -> list[HubSource]:
        """The parts and LoRAs that are still to be downloaded."""
        sources = [*(chosen.source for chosen in self._chosen.values()), *self.loras]
        return [source for source in dict.fromkeys(sources) if source and not source.is_on_disk(self.downloads)]

    def download_bytes(self) -> int:
        return sum(source.bytes for source in self.missing_sources())

    def download_notice(self) -> str | None:
        """What the job would download, and which quantised files spare it a download."""
        notices = [chosen.notice for chosen in self._chosen.values() if chosen.notice]
        if size := self.download_bytes():
            notices.insert(0, f'{self.id} needs a download of about {readable_size(size)} into "{self.downloads}".')
        return " ".join(notices) or None

    def files(self, monitor: Monitor) -> Files:
        """Downloads what is missing, after saying how much that is. Then checks every part, and returns their paths."""
        if notice := self.download_notice():
            monitor.notice(notice)
        if missing := self.missing_sources():
            with monitor.timed("download"):
                _download(missing, self.downloads, monitor)
        for part, chosen in self._chosen.items():
            self.spec.check_part(part, chosen.path)
        for lora in self.loras:
            for notice in self.spec.inspect_lora(lora.location(self.downloads)).notices:
                monitor.notice(notice)
        return self.locations

    @cached_property
    def _chosen(self) -> dict[str, Chosen]:
        return recall(self.identity, self._choose)

    def _choose(self) -> dict[str, Chosen]:
        """Picks one file or folder for each part."""
        by_part = self.definition.sources
        is_searchable = any(source.pattern for sources in by_part.values() for source in sources)
        owned = owned_weights(self.folders, self.downloads) if is_searchable else []
        chosen = {}
        for part, sources in by_part.items():
            # Only the transformers follow the job's precision, so that one download of an encoder serves every job.
            precision = self.precision if part.startswith("transformer") else None
            fits_part = partial(fits, self.spec, part)
            chosen[part] = choose(sources, precision, self.accepts_quantised, owned, self.downloads, fits_part)
        return chosen


def default_model(device: str) -> str:
    """The id of the model for a job that names none."""
    return DEMO if device == "cpu" else STANDARD


@remembered
def find_model(name: str, settings: Settings | None = None, low: str | None = None) -> Model:
    """The model with this id or path, with its local files checked. `low` is the job's `model_low`."""
    settings = settings or Settings()
    known = definition_files()
    path = user_path(name)
    if name.lower() in known:
        found = with_low_expert(name.lower(), read_definition(known[name.lower()]), low)
    elif not exists(path):
        raise UserError(f'model "{name}" is not a known id, a folder or a file. {suggest(name, known)}')
    elif path.suffix.lower() == ".json":
        found = with_low_expert(str(path), read_definition(path), low)
    else:
        found = identify_path(path, low)
    id, definition, low, notices = found
    spec = spec_of(definition)
    spec.check_definition(id, definition.sources)
    model = Model(id, spec, definition, settings.model_folders, settings.downloads, notices, low)
    for part, sources in definition.sources.items():
        if all(source.is_local for source in sources):
            spec.check_part(part, model.locations[part])
    if not definition.sources["vae"][0].is_local:
        return model
    # The user's own VAE may have other strides than the definition assumes.
    size_multiple, frame_multiple = spec.multiples(model.locations["vae"])
    multiples = {"size_multiple": size_multiple, "frame_multiple": frame_multiple}
    return replace(model, definition=definition.model_copy(update=multiples))


def _download(sources: list[HubSource], folder: Path, monitor: Monitor) -> None:
    try:
        download(sources, folder, monitor)
    except HubError as error:
        raise UserError(
            f"{error} Try again: finished files are kept. Or use files that you have, with --model-folder or "
            f"--model FOLDER, or try --model {DEMO}, which needs no download."
        ) from error
