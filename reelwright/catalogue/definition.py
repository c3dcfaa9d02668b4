"""What a model's JSON file says: a bundled one in `defaults/models`, or a user's own."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from models.registry import DEFAULT_FAMILY, FAMILIES
from models.wan.config import TransformerConfig
from reelwright.catalogue.model_folders import folder_parts
from reelwright.catalogue.weight_sources import WeightSource
from reelwright.job.documents import blaming, read_document, without_version
from reelwright.job.options import Job, layered
from reelwright.job.schema import Schema, listed, one_of, suggest
from shared.errors import UserError
from shared.files import exists
from shared.folders import DEFAULTS, data_folder

VERSION = 1

Conditioning = Literal["text", "image", "first_frame", "vace"]
Part = Literal["transformer", "transformer_low", "text_encoder", "tokenizer", "vae", "image_encoder"]
Candidates = Annotated[tuple[WeightSource, ...], Field(min_length=1, max_length=32), BeforeValidator(listed)]


class Definition(Schema):
    """As read, with the file's `base` and `folder` already laid out into `defaults` and `sources`."""

    name: str
    family: Annotated[str, AfterValidator(lambda name: one_of(name, list(FAMILIES)))] = DEFAULT_FAMILY
    defaults: Job  # its LoRAs are built in: a job's own come on top
    conditioning: Conditioning = "text"
    fps: int = Field(gt=0, le=120)
    size_multiple: int = Field(default=16, gt=0, le=256)
    frame_multiple: int = Field(default=4, gt=0, le=16)  # a clip has a multiple of this many frames, plus one
    transformer: TransformerConfig | None = None  # for a transformer that is not on disk yet
    sources: dict[Part, Candidates]  # the best first
    caches: str | None = None  # the file in `defaults/caches` that holds its step caches' constants
    hint: str | None = None  # a word in a file's name that tells this model from others of its shapes
    notice: str | None = None  # shown with every job, and recorded in its video
    vocabulary: tuple[str, ...] | None = None

    @property
    def inputs(self) -> tuple[str, ...]:
        """The job keys of the media that the model takes."""
        return FAMILIES[self.family].inputs(self.conditioning)

    @property
    def has_two_experts(self) -> bool:
        return "transformer_low" in self.sources


def finetunes_folder() -> Path:
    return data_folder() / "finetunes"


def bundled_files() -> dict[str, Path]:
    return _files_in(DEFAULTS / "models")


def definition_files() -> dict[str, Path]:
    """By id. The user's own win over the bundled ones."""
    return bundled_files() | _files_in(finetunes_folder())


def read_definitions() -> dict[str, Definition]:
    """Leaves out any that is damaged. The `models` command, or a job that names it, says why."""
    definitions = {}
    for id, path in definition_files().items():
        with suppress(UserError):
            definitions[id] = read_definition(path)
    return definitions


def read_definition(path: Path, heirs: tuple[Path, ...] = ()) -> Definition:
    return _read_bundled(path) if path.parent == DEFAULTS / "models" else _read(path, heirs)


@cache
def _read_bundled(path: Path) -> Definition:
    return _read(path, ())


def _read(path: Path, heirs: tuple[Path, ...]) -> Definition:
    with blaming(path):
        values = without_version(read_document(path), VERSION)
        base = _base(str(values.pop("base")), (*heirs, path)) if "base" in values else {}
        if "folder" in values:
            base["sources"] = folder_parts(_local(path.parent, str(values.pop("folder"))), base.get("sources", {}))
        sources = base.get("sources", {}) | {
            part: value and [_anchored(path.parent, candidate) for candidate in _items(value)]
            for part, value in _table(values, "sources").items()
        }
        own = Job.parse(_table(values, "defaults")).with_paths(lambda name: _beside(path.parent, name))
        inherited = base.get("defaults", {})
        loras = [*inherited.get("loras", ()), *(own.loras or ())]
        merged = {
            "defaults": layered(inherited, own.given()) | ({"loras": loras} if loras else {}),
            "sources": {part: value for part, value in sources.items() if value is not None},
        }
        return _complete(Definition.parse(base | {"name": path.stem, "hint": None} | values | merged))


def _files_in(folder: Path) -> dict[str, Path]:
    return {path.stem.lower(): path for path in sorted(folder.glob("[!.]*")) if path.suffix.lower() == ".json"}


def _base(id: str, heirs: tuple[Path, ...]) -> dict[str, Any]:
    """A file that takes a bundled model's id may have that model as its base."""
    known = bundled_files() | {id: path for id, path in definition_files().items() if path not in heirs}
    path = (bundled_files() if heirs[-1].is_relative_to(DEFAULTS) else known).get(id.lower())
    if path is None or path in heirs:
        raise UserError(f'base "{id}" is not the id of another model. {suggest(id, known)}')
    definition = read_definition(path, heirs)
    return dict(definition) | {"defaults": definition.defaults.given()}


def _table(values: dict[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(table := values.get(key, {}), dict):
        raise UserError(f'"{key}" must be an object of keys and values.')
    return table


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _anchored(folder: Path, candidate: Any) -> WeightSource:
    parsed = WeightSource.parse({"path": candidate} if isinstance(candidate, str) else candidate)
    is_local = parsed.path and not parsed.repo
    return parsed.model_copy(update={"path": str(_local(folder, str(parsed.path)))}) if is_local else parsed


def _local(folder: Path, name: str) -> Path:
    return Path(os.path.normpath(folder.absolute() / os.path.expanduser(name)))  # noqa: PTH111 (see `user_path`)


def _beside(folder: Path, name: str) -> str:
    return str(path) if exists(path := _local(folder, name)) else name


def _complete(definition: Definition) -> Definition:
    needed = ["size", "frames", "steps", "guidance", "shift", *(["boundary"] * definition.has_two_experts)]
    missing = [f"defaults.{key}" for key in needed if getattr(definition.defaults, key) is None]
    for part in ("transformer", "text_encoder", "tokenizer", "vae", *definition.sources):
        if not any(candidate.path for candidate in definition.sources.get(part, ())):  # type: ignore[call-overload]
            missing.append(f"a path in sources.{part}")
    if missing:
        raise UserError(f'It lacks {missing[0]}. State it, or name a "base" model that does.')
    return definition
