"""A model's definition: a JSON file that is bundled in `defaults/models`, or is the user's own."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationInfo, field_validator

from models.family import Config
from models.registry import DEFAULT_FAMILY, FAMILIES
from reelwright.catalogue.weight_sources import WeightSource, local_sources
from reelwright.job.documents import blaming, read_document, without_version
from reelwright.job.frame_counts import FrameCounts
from reelwright.job.options import Job, layered
from reelwright.job.paths import checked_path
from reelwright.job.schema import Schema, listed, suggest
from shared.errors import UserError
from shared.files import exists, is_dir
from shared.folders import DEFAULTS, data_folder

VERSION = 1

Sources = Annotated[tuple[WeightSource, ...], Field(min_length=1, max_length=32), BeforeValidator(listed)]


class Definition(Schema):
    """A parsed model definition. The file's `base` and `folder` keys are already merged into the other fields."""

    name: str
    family: str = DEFAULT_FAMILY  # a key of `models.registry.FAMILIES`
    defaults: Job  # a job's LoRAs are added to those here, and do not replace them
    conditioning: str = "text"
    fps: int = Field(gt=0, le=120)
    size_multiple: int = Field(default=16, gt=0, le=256)
    frame_multiple: int = Field(default=4, gt=0, le=32)  # a clip has `fewest_frames`, plus a multiple of this
    fewest_frames: int = Field(default=1, gt=0, le=256, exclude_if=lambda value: value == 1)
    transformer: Config | None = None  # the dimensions, so that a job can be planned before the download
    sources: dict[str, Sources]  # for each part, where its weights can come from, the best first
    caches: str | None = None  # the file in `defaults/caches` that holds its step caches' constants
    hint: str | None = None  # the words in a file's name that tell this model from others of the same shape
    notice: str | None = None  # shown with every job, and recorded in its video
    vocabulary: tuple[str, ...] | None = None  # the only words that it knows; set for the demo

    @field_validator("transformer")
    @classmethod
    def _read_dimensions(cls, value: Any, info: ValidationInfo) -> Config | None:
        return _config_reader(info.data["family"]).validate_python(value)

    @property
    def inputs(self) -> tuple[str, ...]:
        """The job keys of the images and videos that the model takes."""
        return FAMILIES[self.family].inputs(self.conditioning)

    @property
    def frame_counts(self) -> FrameCounts:
        return FrameCounts(self.frame_multiple, self.fewest_frames)

    @property
    def may_be_suggested(self) -> bool:
        """Not the demo, which alone has a vocabulary, nor a model whose licence the user would have to accept."""
        if self.vocabulary or not self.transformer:
            return not self.vocabulary
        return not FAMILIES[self.family].spec(self.transformer, self.conditioning).traits.licence

    @property
    def has_two_experts(self) -> bool:
        return "transformer_low" in self.sources


def finetunes_folder() -> Path:
    """Where the user's own definitions are."""
    return data_folder() / "finetunes"


def bundled_files() -> dict[str, Path]:
    """The bundled definitions' files, by id."""
    return _files_in(DEFAULTS / "models")


def definition_files() -> dict[str, Path]:
    """All definitions' files, by id. The user's own win over the bundled ones."""
    return bundled_files() | _files_in(finetunes_folder())


def read_definitions() -> dict[str, Definition]:
    """All definitions, by id. A damaged one is left out; the `models` command, or a job that names it, says why."""
    definitions = {}
    for id, path in definition_files().items():
        with suppress(UserError):
            definitions[id] = read_definition(path)
    return definitions


def read_definition(path: Path, children: tuple[Path, ...] = ()) -> Definition:
    """Reads one file. `children` are the files being read that inherit from it, so that a loop can be refused."""
    return _read_bundled(path) if path.parent == DEFAULTS / "models" else _read(path, children)


@cache
def _read_bundled(path: Path) -> Definition:
    return _read(path, ())


def _read(path: Path, children: tuple[Path, ...]) -> Definition:
    with blaming(path):
        values = without_version(read_document(path), VERSION)
        base = _read_base(str(values.pop("base")), (*children, path)) if "base" in values else {}
        family = str(values.get("family", base.get("family", DEFAULT_FAMILY)))
        if family not in FAMILIES:
            raise UserError(f'family "{family}" is unknown. {suggest(family, FAMILIES)}')
        sources = dict(base.get("sources", {}))
        if "folder" in values:
            sources |= _folder_sources(family, _absolute(path.parent, str(values.pop("folder"))))
        merged = {
            "sources": _merged_sources(sources, _object(values, "sources"), path.parent),
            "defaults": _merged_defaults(base.get("defaults", {}), _object(values, "defaults"), path.parent),
        }
        never_inherited = {"name": path.stem, "hint": None}
        definition = Definition.parse(base | never_inherited | values | merged)
        _check_against_family(definition)
        _check_complete(definition)
        _check_boundary(definition)
        return definition


def _read_base(id: str, children: tuple[Path, ...]) -> dict[str, Any]:
    """The values of the model that the last of `children` names as its base."""
    # A user's file that takes a bundled model's id may have that same bundled model as its base.
    known = bundled_files() | {id: path for id, path in definition_files().items() if path not in children}
    is_bundled = children[-1].is_relative_to(DEFAULTS)
    path = (bundled_files() if is_bundled else known).get(id.lower())
    if path is None or path in children:
        raise UserError(f'base "{id}" is not the id of another model. {suggest(id, known)}')
    definition = read_definition(path, children)
    return dict(definition) | {"defaults": definition.defaults.given()}


def _folder_sources(family: str, folder: Path) -> dict[str, tuple[WeightSource, ...]]:
    if not is_dir(folder):
        raise UserError(f'"{folder}" is not a folder. Check its path.')
    return local_sources(FAMILIES[family].find_parts(folder))


def _merged_sources(inherited: dict[str, Any], own: dict[str, Any], folder: Path) -> dict[str, Any]:
    """A file's own sources replace the inherited ones part by part, and null removes a part."""
    sources = dict(inherited)
    for part, value in own.items():
        entries = value if isinstance(value, list) else [value]
        sources[part] = [_read_source(folder, entry) for entry in entries] if value else value
    return {part: value for part, value in sources.items() if value is not None}


def _read_source(folder: Path, entry: Any) -> WeightSource:
    """One entry of `sources`. A local path is taken relative to the definition's folder."""
    source = WeightSource.parse({"path": entry} if isinstance(entry, str) else entry)
    if not source.is_local:
        return source
    return source.model_copy(update={"path": str(_absolute(folder, str(source.path)))})


def _merged_defaults(inherited: dict[str, Any], own: dict[str, Any], folder: Path) -> dict[str, Any]:
    """A file's own defaults replace the inherited ones, except that their LoRAs add up."""
    job = Job.parse(own).with_paths(lambda name: _beside(folder, name))
    defaults = layered(inherited, job.given())
    loras = [*inherited.get("loras", ()), *(job.loras or ())]
    return defaults | {"loras": loras} if loras else defaults


def _check_against_family(definition: Definition) -> None:
    family = FAMILIES[definition.family]
    if (conditioning := definition.conditioning) not in family.conditionings:
        raise UserError(f'conditioning "{conditioning}" is unknown. {suggest(conditioning, family.conditionings)}')
    for part in definition.sources:
        if part not in family.parts:
            raise UserError(f"sources.{part} is not a part of the model. {suggest(part, family.parts)}")


def _check_complete(definition: Definition) -> None:
    needed = ["size", "frames", "steps", "guidance", "shift"]
    if definition.has_two_experts:
        needed.append("boundary")
    missing = [f"defaults.{key}" for key in needed if getattr(definition.defaults, key) is None]
    for part in (*FAMILIES[definition.family].required_parts, *definition.sources):
        if not any(source.path for source in definition.sources.get(part, ())):
            missing.append(f"a path in sources.{part}")
    if missing:
        raise UserError(f'It lacks {missing[0]}. State it, or name a "base" model that does.')


def _check_boundary(definition: Definition) -> None:
    """Refuses a boundary given as a share, as Wan's own configs and Diffusers give it. No step lies below it."""
    boundary = definition.defaults.boundary
    if definition.has_two_experts and boundary and boundary <= 1:
        raise UserError(
            f"defaults.boundary is a timestep from 0 to 1000, so at {boundary:g} the low-noise expert would never "
            f"run. Write {boundary * 1000:g}."
        )


@cache
def _config_reader(family: str) -> TypeAdapter[Config]:
    """Validates a definition's `transformer` as that family's dataclass."""
    config_or_none: Any = FAMILIES[family].config_type | None
    return TypeAdapter(config_or_none, config=Schema.model_config)


def _files_in(folder: Path) -> dict[str, Path]:
    return {path.stem.lower(): path for path in sorted(folder.glob("[!.]*")) if path.suffix.lower() == ".json"}


def _object(values: dict[str, Any], key: str) -> dict[str, Any]:
    """The JSON object under a key, or an empty one."""
    value = values.get(key, {})
    if not isinstance(value, dict):
        raise UserError(f'"{key}" must be an object of keys and values.')
    return value


def _absolute(folder: Path, name: str) -> Path:
    try:
        name = checked_path(name)
    except ValueError as error:
        raise UserError(str(error)) from error
    return Path(os.path.normpath(folder.absolute() / os.path.expanduser(name)))  # noqa: PTH111 (see `user_path`)


def _beside(folder: Path, name: str) -> str:
    """The path of the file of that name in the folder, if there is one. Otherwise the name as it is."""
    path = _absolute(folder, name)
    return str(path) if exists(path) else name
