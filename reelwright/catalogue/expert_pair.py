"""Settles which transformer is a model's high-noise expert and which its low-noise one, from names and `model_low`."""

from pathlib import Path

from models.family import Spec
from reelwright.catalogue.definition import definition_files, read_definition
from reelwright.catalogue.expert_files import is_clear, named_expert, partners
from reelwright.catalogue.spec import spec_of
from reelwright.catalogue.weight_sources import WeightSource
from reelwright.job.schema import suggest
from shared.errors import UserError
from shared.files import exists
from shared.folders import user_path
from shared.weights.header import read_header

ALONE = "none"  # the `model_low` that runs one transformer on every step


def expert_of(transformer: Path) -> tuple[str | None, bool]:
    """The expert that a transformer seems to be, if any, and whether that is beyond doubt."""
    if expert := named_expert(transformer):
        return expert, is_clear(transformer)
    # Kijai's files state it in their metadata, which survives renaming.
    model_type = str(read_header(transformer).metadata.get("model_type", "")).lower()
    expert = next((expert for expert in ("high", "low") if model_type.endswith(expert)), None)
    return expert, expert is not None


def only_partner(transformer: Path) -> Path | None:
    """The other expert's file, if there is one. Raises `UserError` if several names suit equally well."""
    found = partners(transformer)
    if len(found) > 1:
        raise UserError(
            f'The other expert of "{transformer.name}" could be "{found[0]}" or "{found[1]}". '
            "Give the high-noise file as --model and the low-noise file as --model-low."
        )
    return found[0] if found else None


def low_expert(low: str, high: Path | None, spec: Spec) -> tuple[str, tuple[WeightSource, ...]]:
    """Reads `model_low`, a file or the id of a model whose low-noise expert is meant. Returns its id and sources.

    `high` is the model's own transformer, if the user gave it as a file. `spec` is what the expert has to fit.
    """
    known = definition_files()
    if low.lower() in known:
        _check_order(high, None)
        return low.lower(), _low_expert_of(low.lower(), known[low.lower()], spec)
    path = user_path(low)
    if not exists(path):
        raise UserError(f'model_low "{low}" is not a file, a known id or "{ALONE}". {suggest(low, [ALONE, *known])}')
    _check_order(high, path)
    try:
        spec.check_part("transformer_low", path)
    except UserError as error:
        raise UserError(f"model_low does not suit the model: {error}") from error
    return str(path), (WeightSource(path=str(path)),)


def _low_expert_of(id: str, file: Path, spec: Spec) -> tuple[WeightSource, ...]:
    definition = read_definition(file)
    if not definition.has_two_experts:
        raise UserError(f"model_low: {id} has no low-noise expert. Give a low-noise file, or a model with two experts.")
    if spec_of(definition).config != spec.config:
        raise UserError(f"model_low: {id} has other shapes than the model. Use the low-noise expert made for it.")
    return definition.sources["transformer_low"]


def _check_order(high: Path | None, low: Path | None) -> None:
    """Raises `UserError` if either file is plainly the other expert's."""
    if high and low and high.samefile(low):
        raise UserError(f'model and model_low are both "{high.name}". To run it alone, use --model-low {ALONE}.')
    first, is_first_clear = expert_of(high) if high else (None, False)
    second, is_second_clear = expert_of(low) if low else (None, False)
    if high and low and (first, second) == ("low", "high"):
        raise UserError(
            f'The experts are swapped: "{high.name}" is the low-noise one, and "{low.name}" the high-noise one. '
            "Give the high-noise file as --model and the low-noise file as --model-low."
        )
    if high and first == "low" and is_first_clear:
        raise UserError(f'model "{high.name}" is a low-noise expert. With --model-low, give the high-noise file.')
    if low and second == "high" and is_second_clear:
        raise UserError(f'model_low "{low.name}" is a high-noise expert. Give the low-noise file.')
