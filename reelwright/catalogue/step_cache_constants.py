"""The constants of a model's step caches: bundled in `defaults/caches`, or fitted by `tools.calibrate`."""

from hashlib import sha256
from pathlib import Path
from typing import Annotated

from pydantic import Field

from reelwright.catalogue.model import Model
from reelwright.job.documents import blaming, read_document, without_version
from reelwright.job.options import MAX_STEPS, Share
from reelwright.job.schema import Schema
from shared.errors import UserError
from shared.folders import DEFAULTS, data_folder

VERSION = 1

Ratios = Annotated[tuple[Annotated[float, Field(gt=0)], ...], Field(min_length=1, max_length=MAX_STEPS)]


class TeaConstants(Schema):
    threshold: float = Field(gt=0)
    first_steps: int = Field(ge=0)  # always computed
    coefficients: tuple[float, ...] = Field(min_length=1, max_length=8)


class MagConstants(Schema):
    threshold: float = Field(gt=0)
    most_skips: int = Field(ge=1)
    retention: Share  # of each expert's steps, always computed
    computes_high_noise: bool = False  # every step of the first expert
    conditional: Ratios
    unconditional: Ratios


class Constants(Schema):
    origin: str
    teacache: TeaConstants | None = None
    magcache: MagConstants | None = None
    magcache_from_image: MagConstants | None = None  # where that differs


def calibration_file(model: Model) -> Path:
    """An id may be a path."""
    return data_folder() / "calibrations" / f"{sha256(model.id.encode(errors='replace')).hexdigest()[:16]}.json"


def bundled_constants(name: str) -> Constants | None:
    files = {path.stem: path for path in (DEFAULTS / "caches").glob("*.json")}
    return _read(files[name.lower()]) if name.lower() in files else None


def constants_of(model: Model) -> Constants:
    """The user's own ratios win over the bundled ones."""
    name = model.definition.caches
    if not (constants := bundled_constants(name) if name else Constants(origin="")):
        raise UserError(f'{model.id}: caches "{name}" is no bundled model with such constants. Name one, or null.')
    if (own := calibration_file(model)).is_file():
        return _read(own).model_copy(update={"teacache": constants.teacache})
    return constants


def _read(path: Path) -> Constants:
    with blaming(path):
        return Constants.parse(without_version(read_document(path), VERSION))
