"""From a job's `model` (an id, a folder, a transformer file or a definition) to its shapes, defaults and files."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

from models.family import Family, Files, Spec
from models.registry import FAMILIES
from models.wan.config import PATCH, TransformerConfig
from models.wan.vae.config import VaeConfig
from reelwright.catalogue.checks import check_kind, fits, stated_config
from reelwright.catalogue.definition import Definition, definition_files, read_definition
from reelwright.catalogue.identify import recognise
from reelwright.catalogue.local_files import owned_weights
from reelwright.catalogue.weight_sources import Chosen, choose, models_folder
from reelwright.job.schema import suggest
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
    id: str  # a catalogue id, or an absolute path
    spec: Spec
    definition: Definition
    notices: tuple[str, ...] = ()
    # What a job and the settings add:
    folders: tuple[str, ...] = ()  # searched before anything is downloaded
    precision: str | None = None
    takes_coarser: bool = True  # a quantised file on disk, rather than a download that suits the precision
    loras: tuple[HubSource, ...] = ()  # those on the hub

    @property
    def family(self) -> Family:
        return FAMILIES[self.definition.family]

    @property
    def config(self) -> TransformerConfig:
        return self.spec.config  # type: ignore[attr-defined, no-any-return]

    @property
    def fps(self) -> int:
        return self.definition.fps

    @property
    def vocabulary(self) -> tuple[str, ...] | None:
        return self.definition.vocabulary

    @property
    def locations(self) -> Files:
        """Where the components are, or will be once downloaded."""
        return {part: self._chosen[part].path for part in self.family.parts if part in self._chosen}

    @property
    def identity(self) -> tuple[object, ...]:
        """All that decides which files it uses."""
        return self.id, self.folders, self.precision, self.takes_coarser

    def for_precision(self, precision: str) -> "Model":
        """With the files that serve the precision at the least download."""
        return replace(self, precision=precision)

    def missing_sources(self) -> list[HubSource]:
        sources = [*(chosen.source for chosen in self._chosen.values()), *self.loras]
        return [source for source in dict.fromkeys(sources) if source and not source.is_on_disk(models_folder())]

    def download_bytes(self) -> int:
        return sum(source.bytes for source in self.missing_sources())

    def download_notice(self) -> str | None:
        """What the job would download, and which quantised files spare it a download."""
        notices = [chosen.notice for chosen in self._chosen.values() if chosen.notice]
        if size := self.download_bytes():
            notices.insert(0, f'{self.id} needs a download of about {readable_size(size)} into "{models_folder()}".')
        return " ".join(notices) or None

    def files(self, monitor: Monitor) -> Files:
        """Downloads what is missing, after saying how much that is."""
        if notice := self.download_notice():
            monitor.notice(notice)
        if missing := self.missing_sources():
            with monitor.timed("download"):
                _download(missing, monitor)
        for part, chosen in self._chosen.items():
            self.spec.check_part(part, chosen.path)
        for lora in self.loras:
            for notice in self.spec.inspect_lora(lora.location(models_folder())).notices:
                monitor.notice(notice)
        return self.locations

    @cached_property
    def _chosen(self) -> dict[str, Chosen]:
        return recall(self.identity, self._choose)

    def _choose(self) -> dict[str, Chosen]:
        sources = self.definition.sources
        owned = owned_weights(self.folders) if any(one.pattern for some in sources.values() for one in some) else []
        return {
            part: choose(
                candidates,
                self.precision if part.startswith("transformer") else None,  # so one encoder serves every job
                self.takes_coarser,
                owned,
                partial(fits, self.spec, part),
            )
            for part, candidates in sources.items()
        }


def default_model(device: str) -> str:
    return DEMO if device == "cpu" else STANDARD


@remembered
def find_model(name: str, folders: tuple[str, ...] = ()) -> Model:
    """`folders` is the setting `model_folders`."""
    known, path, notices = definition_files(), user_path(name), list[str]()
    if name.lower() in known:
        id, definition = name.lower(), read_definition(known[name.lower()])
    elif not exists(path):
        raise UserError(f'model "{name}" is not a known id, a folder or a file. {suggest(name, known)}')
    elif path.suffix.lower() == ".json":
        id, definition = str(path), read_definition(path)
    else:
        id, (definition, notices) = str(path), recognise(path)
    config = stated_config(definition)
    check_kind(id, definition, config)
    model = Model(
        id, FAMILIES[definition.family].spec(config, definition.conditioning), definition, tuple(notices), folders
    )
    for part, candidates in definition.sources.items():
        if all(candidate.is_local for candidate in candidates):
            model.spec.check_part(part, model._chosen[part].path)
    if not definition.sources["vae"][0].is_local:
        return model
    vae = VaeConfig.find(model.locations["vae"], config.out_channels)
    multiples = {"size_multiple": PATCH * vae.stride, "frame_multiple": vae.time_stride}
    return replace(model, definition=definition.model_copy(update=multiples))


def _download(sources: list[HubSource], monitor: Monitor) -> None:
    try:
        download(sources, models_folder(), monitor)
    except HubError as error:
        raise UserError(
            f"{error} Try again: finished files are kept. Or use files that you have, with --model-folder or "
            f"--model FOLDER, or try --model {DEMO}, which needs no download."
        ) from error
