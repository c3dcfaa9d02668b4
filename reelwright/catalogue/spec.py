"""Works out which transformer a definition means, and whether a file fits it. Only headers are read."""

from pathlib import Path

from models.family import Spec
from models.registry import FAMILIES
from reelwright.catalogue.definition import Definition
from shared.errors import UserError
from shared.weights.containers import UnreadableFile


def spec_of(definition: Definition) -> Spec:
    """The model that a definition describes. A local transformer's own dimensions win over those in the JSON."""
    family = FAMILIES[definition.family]
    stated = family.spec(definition.transformer, definition.conditioning) if definition.transformer else None
    source = definition.sources["transformer"][0]
    if not source.is_local:
        if stated is None:
            raise UserError(
                f'"{definition.name}" lacks "transformer", its dimensions. Name a "base" model that has them.'
            )
        return stated
    path = Path(str(source.path))
    # A single file does not record everything (its number of heads, for one), so keep what is stated if it fits.
    if stated and path.is_file() and fits(stated, "transformer", path):
        return stated
    return family.spec(family.read_config(path), definition.conditioning)


def fits(spec: Spec, part: str, path: Path) -> bool:
    """Whether the file can serve as that part of the model."""
    try:
        spec.check_part(part, path)
    except UnreadableFile:
        raise  # the file may well fit, so tell the user that the system refuses to read it
    except UserError:
        return False
    return True
