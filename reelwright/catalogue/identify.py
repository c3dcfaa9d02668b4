"""Makes a definition for a user's folder or transformer file, from the bundled model that it resembles most."""

from pathlib import Path

from models.family import Match, Spec
from models.registry import FAMILIES
from reelwright.catalogue.definition import Definition, bundled_files, read_definition
from reelwright.catalogue.expert_files import OTHER_EXPERT, mentions_noise, named_expert, partner
from reelwright.catalogue.spec import spec_of
from reelwright.catalogue.weight_sources import local_sources
from shared.errors import UserError

_PART_OF_EXPERT = {"high": "transformer", "low": "transformer_low"}


def identify(path: Path) -> tuple[Definition, list[str]]:
    """The closest bundled definition with the user's files as its sources, and notices about what was assumed."""
    family, match = _match(path)
    parts = _expert_files(path) if match.spec.traits.may_be_expert and not path.is_dir() else match.parts
    base_id, base = _closest_bundled(family, match.spec, path, has_low="transformer_low" in parts)
    base_spec = spec_of(base)
    has_same_shape = base_spec.config == match.spec.config
    if not {"text_encoder", "vae"} <= parts.keys() and not match.spec.can_use_parts_of(base_spec):
        raise UserError(
            f'"{path}" does not fit the text encoder and VAE of any known model. Give its whole Diffusers folder.'
        )

    notices = []
    sources = dict(base.sources)
    if "transformer" in parts and "transformer_low" in parts:
        if not path.is_dir():
            high, low = parts["transformer"].name, parts["transformer_low"].name
            notices.append(f'By their names, the experts are "{high}" and "{low}".')
    elif base.has_two_experts and has_same_shape and mentions_noise(path) and not path.is_dir():
        missing = OTHER_EXPERT[str(named_expert(path))]
        notices.append(f'No {missing}-noise file lies beside "{path.name}", so that expert is {base_id}\'s own.')
    else:
        parts = match.parts  # whatever its name says, it is the only transformer
        if sources.pop("transformer_low", None):
            notices.append(f'"{path.name}" has no second expert, so it runs every step alone.')
    sources |= local_sources(parts)

    has_two_experts = "transformer_low" in sources
    defaults = base.defaults
    if has_two_experts:
        usual = defaults.boundary or FAMILIES[family].default_boundary
        defaults = defaults.model_copy(update={"boundary": usual if match.boundary is None else match.boundary})
    if has_same_shape and not base.notice:
        notices.append(f'"{path.name}" is taken for a version of {base_id}, and gets its defaults.')
    caches = base.caches if has_same_shape and has_two_experts == base.has_two_experts else None
    return base.model_copy(update={"sources": sources, "defaults": defaults, "caches": caches}), notices


def _match(path: Path) -> tuple[str, Match]:
    """The first family that recognises the path, and what it found."""
    refusals = []
    for name, family in FAMILIES.items():
        try:
            return name, family.identify(path)
        except UserError as error:
            refusals.append(error)
    raise refusals[0]


def _expert_files(file: Path) -> dict[str, Path]:
    """Maps a transformer file to the expert that its name suggests, and adds the other expert's file if found."""
    expert = named_expert(file)
    other_file = partner(file)
    if expert and other_file:
        return {_PART_OF_EXPERT[expert]: file, _PART_OF_EXPERT[OTHER_EXPERT[expert]]: other_file}
    if expert and mentions_noise(file):
        return {_PART_OF_EXPERT[expert]: file}
    return {"transformer": file}


def _closest_bundled(family: str, spec: Spec, path: Path, has_low: bool) -> tuple[str, Definition]:
    """The id and definition of the family's bundled model that is most like the user's."""
    is_expert = has_low or (mentions_noise(path) and not path.is_dir())

    def likeness(definition: Definition) -> tuple[bool, ...]:
        """A sort key for how well a bundled model matches, with the most important criterion first."""
        bundled = spec_of(definition)
        has_same_shape = bundled.config == spec.config
        has_hint = bool(definition.hint and definition.hint in path.name.lower())
        is_demo = definition.transformer is None
        # The demo matches only an identical config, and a model with a hint only a name that contains it.
        is_eligible = has_same_shape if is_demo else has_hint or not definition.hint
        return (
            is_eligible,
            is_demo and has_same_shape,
            *spec.same_task(bundled),
            definition.has_two_experts == is_expert,
            has_same_shape,
            has_hint,
        )

    definitions = {id: read_definition(file) for id, file in bundled_files().items()}
    ids = [id for id, definition in definitions.items() if definition.family == family]
    closest = max(ids, key=lambda id: likeness(definitions[id]))
    return closest, definitions[closest]
