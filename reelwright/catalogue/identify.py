"""Makes a definition for a user's folder or transformer file, from the bundled model that it resembles most."""

from pathlib import Path
from typing import NamedTuple

from models.family import ForeignFile, Match, Spec
from models.registry import FAMILIES
from reelwright.catalogue.definition import Definition, bundled_files, read_definition
from reelwright.catalogue.expert_files import are_exact_pair, mentions_noise
from reelwright.catalogue.expert_pair import ALONE, expert_of, low_expert, only_partner
from reelwright.catalogue.spec import spec_of
from reelwright.catalogue.weight_sources import local_sources
from shared.errors import UserError


class Identified(NamedTuple):
    """A model's definition, with the values of `model` and `model_low` that lead to it again."""

    id: str
    definition: Definition
    low: str | None
    notices: tuple[str, ...]


def identify_path(path: Path, low: str | None) -> Identified:
    """The closest bundled definition with the user's files as its sources. `low` is the job's `model_low`."""
    family, match = _match(path)
    has_low = "transformer_low" in match.parts
    is_one_transformer = match.parts["transformer"] == path
    can_be_expert = _can_be_expert(family, match.spec, path)
    if low and low.lower() != ALONE:
        if not (has_low or can_be_expert):
            raise _one_expert_only(f'"{path.name}"')
        whole = _like_bundled(path, family, match, match.parts, is_expert=True)
        return _with_given_low(whole, low, path if is_one_transformer else None, match.spec)

    expert, is_clear = expert_of(path) if is_one_transformer else (None, False)
    if low:
        whole = _like_bundled(path, family, match, match.parts, is_expert=has_low or (is_clear and can_be_expert))
        if not (expert or has_low):
            whole = _with_notice(whole, f'model_low has no effect: "{path.name}" has one expert.')
        return _alone(whole)._replace(low=ALONE)
    if expert and can_be_expert:
        return _with_found_partner(path, family, match, expert, is_clear)
    if expert == "high" and mentions_noise(path):
        raise UserError(
            f'"{path.name}" is a high-noise expert, but a model of its kind cannot be paired by name. '
            f"State both experts in a model definition, or use --model-low {ALONE} to run it on every step."
        )
    whole = _like_bundled(path, family, match, match.parts, is_expert=has_low)
    return whole if has_low else _alone(whole)


def with_low_expert(id: str, definition: Definition, low: str | None) -> Identified:
    """A known model, with its low-noise expert replaced or removed as `low`, the job's `model_low`, says."""
    whole = Identified(id, definition, None, ())
    if not low:
        return whole
    if low.lower() == ALONE:
        if not definition.has_two_experts:
            return whole._replace(notices=(f"model_low has no effect: {id} has one expert.",))
        return _alone(whole)._replace(low=ALONE)
    if not definition.has_two_experts:
        raise _one_expert_only(id)
    return _with_given_low(whole, low, None, spec_of(definition))


def _with_found_partner(path: Path, family: str, match: Match, expert: str, is_clear: bool) -> Identified:
    """The model of which `path` seems to be one expert, with the other expert found by its name."""
    if partner := only_partner(path):
        high, low = (path, partner) if expert == "high" else (partner, path)
        pair = _like_bundled(path, family, match, match.parts | {"transformer": high, "transformer_low": low}, True)
        pair = _with_notice(pair, f'By their names, the experts are "{high.name}" and "{low.name}".')
        # A file that arrives later could be a closer partner than a loose one, so the job records this choice.
        return pair if are_exact_pair(high, low) else pair._replace(id=str(high), low=str(low))

    base_id, base = _closest_bundled(family, match.spec, path, is_expert=True)
    can_borrow = base.has_two_experts and spec_of(base).config == match.spec.config
    if expert == "high":
        borrow = f" --model-low {base_id} takes that model's own." if can_borrow else ""
        raise UserError(
            f'"{path.name}" seems to be a high-noise expert, and no low-noise file of a matching name lies beside it. '
            f"Name that file with --model-low.{borrow} If it is a whole model, --model-low {ALONE} runs it alone."
        )
    if is_clear and can_borrow:
        parts = {"transformer_low" if part == "transformer" else part: file for part, file in match.parts.items()}
        notice = (
            f'No high-noise file lies beside "{path.name}", so that expert is {base_id}\'s own. '
            f"--model-low {ALONE} runs the file alone."
        )
        return _with_notice(_like_bundled(path, family, match, parts, is_expert=True), notice)
    return _alone(_like_bundled(path, family, match, match.parts, is_expert=is_clear))


def _like_bundled(path: Path, family: str, match: Match, parts: dict[str, Path], is_expert: bool) -> Identified:
    """The closest bundled model, with these parts in place of its own."""
    base_id, base = _closest_bundled(family, match.spec, path, is_expert)
    base_spec = spec_of(base)
    has_same_shape = base_spec.config == match.spec.config
    if not {"text_encoder", "vae"} <= parts.keys() and not match.spec.can_use_parts_of(base_spec):
        raise UserError(
            f'"{path}" does not fit the text encoder and VAE of any known model. Give its whole Diffusers folder.'
        )
    sources = base.sources | local_sources(parts)
    defaults = base.defaults
    if is_expert:
        usual = defaults.boundary or FAMILIES[family].default_boundary
        defaults = defaults.model_copy(update={"boundary": usual if match.boundary is None else match.boundary})
    caches = base.caches if has_same_shape and (base.has_two_experts or not is_expert) else None
    definition = base.model_copy(update={"sources": sources, "defaults": defaults, "caches": caches})
    notice = f'"{path.name}" is taken for a version of {base_id}, and gets its defaults.'
    return Identified(str(path), definition, None, (notice,) if has_same_shape and not base.notice else ())


def _with_given_low(model: Identified, low: str, high: Path | None, spec: Spec) -> Identified:
    """The model with the low-noise expert that `model_low` names."""
    low, low_sources = low_expert(low, high, spec)
    sources = model.definition.sources | {"transformer_low": low_sources}
    return model._replace(definition=model.definition.model_copy(update={"sources": sources}), low=low)


def _alone(model: Identified) -> Identified:
    """The model without a low-noise expert. Its step caches' constants were fitted to the pair, so they go too."""
    if not model.definition.has_two_experts:
        return model
    sources = {part: source for part, source in model.definition.sources.items() if part != "transformer_low"}
    definition = model.definition.model_copy(update={"sources": sources, "caches": None})
    notice = f'"{Path(model.id).name}" is given no second expert, so it runs every step alone. --model-low names one.'
    return _with_notice(model._replace(definition=definition), notice)


def _with_notice(model: Identified, notice: str) -> Identified:
    return model._replace(notices=(notice, *model.notices))


def _one_expert_only(name: str) -> UserError:
    return UserError(
        f"model_low: {name} is a model with one expert, so it cannot use a second. "
        "Remove --model-low, or give the high-noise expert's file as --model."
    )


def _can_be_expert(family: str, spec: Spec, path: Path) -> bool:
    """Whether a transformer can be one of a pair. Unless its name insists, a size that never came in pairs cannot."""
    if not spec.traits.may_be_expert:
        return False
    definitions = [read_definition(file) for file in bundled_files().values()]
    alike = [one for one in definitions if one.family == family and one.transformer == spec.config]
    return not alike or any(one.has_two_experts for one in alike) or mentions_noise(path)


def _match(path: Path) -> tuple[str, Match]:
    """The first family that recognises the path, and what it found.

    If none does, this raises the most informative refusal. A `ForeignFile` says the least.
    """
    refusals = []
    for name, family in FAMILIES.items():
        try:
            return name, family.identify(path)
        except UserError as error:
            refusals.append(error)
    informative = [error for error in refusals if not isinstance(error, ForeignFile)]
    raise (informative or refusals)[-1]


def _closest_bundled(family: str, spec: Spec, path: Path, is_expert: bool) -> tuple[str, Definition]:
    """The id and definition of the family's bundled model that is most like the user's."""

    def likeness(definition: Definition) -> tuple[bool, ...]:
        """A sort key for how well a bundled model matches, with the most important criterion first."""
        bundled = spec_of(definition)
        has_same_shape = bundled.config == spec.config
        has_hint = bool(definition.hint and all(word in path.name.lower() for word in definition.hint.split()))
        is_demo = definition.transformer is None
        # The demo matches only an identical config, and a model with a hint only a name that contains it.
        is_eligible = has_same_shape if is_demo else has_hint or not definition.hint
        # One that was trained with sparse attention matches only a model that was too, and then it is preferred.
        trained = bundled.traits.trained_attention
        return (
            is_eligible and trained in (None, spec.traits.trained_attention),
            is_demo and has_same_shape,
            *spec.same_task(bundled),
            trained is not None,
            definition.has_two_experts == is_expert,
            has_same_shape,
            has_hint,
        )

    definitions = {id: read_definition(file) for id, file in bundled_files().items()}
    ids = [id for id, definition in definitions.items() if definition.family == family]
    closest = max(ids, key=lambda id: likeness(definitions[id]))
    return closest, definitions[closest]
