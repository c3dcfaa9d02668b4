"""The constants of a model's step caches: bundled in `defaults/caches`, or fitted by `reelwright.calibrate`."""

from hashlib import sha256
from pathlib import Path
from typing import Annotated

from pydantic import Field

from reelwright.catalogue.model import Model
from reelwright.job.documents import blaming, read_document, without_version
from reelwright.job.schema import Schema
from reelwright.job.values import MAX_STEPS, Share
from shared.errors import UserError
from shared.folders import DEFAULTS, data_folder

VERSION = 1

Ratios = Annotated[tuple[Annotated[float, Field(gt=0)], ...], Field(min_length=1, max_length=MAX_STEPS)]


class TeaConstants(Schema):
    """TeaCache's constants. The coefficients are those of its polynomial, which estimates the output's change."""

    threshold: float = Field(gt=0)
    first_steps: int = Field(ge=0)  # this many steps at the start are never skipped
    coefficients: tuple[float, ...] = Field(min_length=1, max_length=8)


class MagConstants(Schema):
    """MagCache's constants. The ratios compare the size of each step's residual with that of the step before."""

    threshold: float = Field(gt=0)
    most_skips: int = Field(ge=1)  # in a row
    retention: Share  # the share of each expert's first steps that is never skipped
    computes_high_noise: bool = False  # never skip a step of the high-noise expert
    conditional: Ratios
    unconditional: Ratios


class Constants(Schema):
    """The contents of one file in `defaults/caches`, or of a user's calibration."""

    origin: str  # where the numbers come from
    teacache: TeaConstants | None = None
    magcache: MagConstants | None = None
    magcache_from_image: MagConstants | None = None  # for a job with a start image, where that differs


def calibration_file(model: Model) -> Path:
    """Where the user's own constants for a model are. The name is a hash, because an id may be a path."""
    return data_folder() / "calibrations" / f"{sha256(model.id.encode(errors='replace')).hexdigest()[:16]}.json"


def bundled_constants(name: str) -> Constants | None:
    """The constants of the bundled model with this id, if it has any."""
    files = {path.stem: path for path in (DEFAULTS / "caches").glob("*.json")}
    return _read(files[name.lower()]) if name.lower() in files else None


def constants_of(model: Model) -> Constants:
    """A model's constants. The user's own MagCache calibration wins over the bundled one."""
    name = model.definition.caches
    constants = bundled_constants(name) if name else Constants(origin="")
    if not constants:
        raise UserError(f'{model.id}: caches "{name}" is no bundled model with such constants. Name one, or null.')
    if (own := calibration_file(model)).is_file():
        return _read(own).model_copy(update={"teacache": constants.teacache})
    return constants


def _read(path: Path) -> Constants:
    with blaming(path):
        return Constants.parse(without_version(read_document(path), VERSION))
