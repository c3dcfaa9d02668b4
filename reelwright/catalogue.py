"""From a job's `model` (an id, a folder or a file) to its shapes, defaults and files."""

import os
from dataclasses import dataclass
from pathlib import Path

from models.wan.config import TransformerConfig
from models.wan.files import WanFiles
from reelwright.components import check_components, diffusers_files, require_text_to_video, size_and_frame_multiples
from reelwright.definition import Definition, read_definitions
from reelwright.folders import DEFAULTS, data_folder, user_path
from reelwright.schema import suggest
from shared.errors import UserError
from shared.monitor import Monitor
from shared.weights.hub import HubError, Source, readable_size

DEMO = "demo"
STANDARD = "wan2.1-t2v-1.3b"


@dataclass(frozen=True)
class Model:
    id: str  # a catalogue id, or an absolute path
    config: TransformerConfig
    definition: Definition
    locations: WanFiles  # where the components are, or will be once downloaded
    sources: tuple[Source, ...] = ()

    @property
    def fps(self) -> int:
        return self.definition.fps

    @property
    def vocabulary(self) -> tuple[str, ...] | None:
        return self.definition.vocabulary

    def for_precision(self, precision: str) -> "Model":
        """With the files that serve the precision at the least download."""
        return self

    def missing_sources(self) -> list[Source]:
        return [source for source in self.sources if not source.is_on_disk(models_folder())]

    def download_bytes(self) -> int:
        return sum(source.bytes for source in self.missing_sources())

    def download_notice(self) -> str | None:
        size = self.download_bytes()
        return f'{self.id} needs a download of about {readable_size(size)} into "{models_folder()}".' if size else None

    def files(self, monitor: Monitor) -> WanFiles:
        """Downloads what is missing, after saying how much that is."""
        if notice := self.download_notice():
            monitor.notice(notice)
            with monitor.timed("download"):
                self._download(monitor)
        check_components(self.locations, self.config)
        return self.locations

    def _download(self, monitor: Monitor) -> None:
        try:
            for source in self.missing_sources():
                source.download(models_folder(), monitor)
        except HubError as error:
            raise UserError(
                f"{error} Try again: finished files are kept. Without the hub, give a Diffusers folder with "
                f"--model FOLDER, or try --model {DEMO}, which needs no download."
            ) from error


def models_folder() -> Path:
    return data_folder() / "models"


def default_model(device: str) -> str:
    return DEMO if device == "cpu" else STANDARD


def find_model(name: str) -> Model:
    definitions = read_definitions()
    if definition := definitions.get(name.lower()):
        return _defined(name.lower(), definition)
    path = user_path(name)
    if not os.path.exists(path):  # noqa: PTH110 (pathlib raises on a name that is too long)
        raise UserError(f'model "{name}" is not a known id, a folder or a file. {suggest(name, definitions)}')
    files = diffusers_files(path) if path.is_dir() else None
    config = TransformerConfig.from_path(files.transformer if files else path)
    require_text_to_video(path, config)
    match = next((id for id, definition in definitions.items() if _has_shapes(definition, config)), STANDARD)
    if files:
        return _from_folder(str(path), definitions[match], files, config)
    return _with_transformer(_defined(match, definitions[match]), path, config)


def _has_shapes(definition: Definition, config: TransformerConfig) -> bool:
    is_absent = definition.folder and not (DEFAULTS / definition.folder).is_dir()
    return not is_absent and _config(definition) == config


def _config(definition: Definition) -> TransformerConfig:
    return definition.transformer or TransformerConfig.from_path(DEFAULTS / str(definition.folder) / "transformer")


def _defined(id: str, definition: Definition) -> Model:
    if definition.folder:
        return _from_folder(id, definition, diffusers_files(DEFAULTS / definition.folder), _config(definition))
    locations = WanFiles(**{part: source.location(models_folder()) for part, source in definition.sources.items()})
    return Model(id, _config(definition), definition, locations, tuple(definition.sources.values()))


def _from_folder(id: str, definition: Definition, files: WanFiles, config: TransformerConfig) -> Model:
    check_components(files, config)
    size, frames = size_and_frame_multiples(files.vae)
    return Model(id, config, definition.model_copy(update={"size_multiple": size, "frame_multiple": frames}), files)


def _with_transformer(base: Model, file: Path, config: TransformerConfig) -> Model:
    if (config.text_dim, config.out_channels) != (base.config.text_dim, base.config.out_channels):
        raise UserError(
            f'"{file}" does not fit the text encoder and VAE of any known model. Give its whole Diffusers folder.'
        )
    locations = WanFiles(**vars(base.locations) | {"transformer": file})
    sources = tuple(source for part, source in base.definition.sources.items() if part != "transformer")
    return Model(str(file), config, base.definition, locations, sources)
