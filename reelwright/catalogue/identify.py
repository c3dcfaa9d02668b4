"""Which bundled model a user's folder or transformer file is a version of, by its shapes and then its name."""

from pathlib import Path

from models.wan.config import TransformerConfig
from reelwright.catalogue.checks import conditionings, stated_config
from reelwright.catalogue.definition import Definition, bundled_files, read_definition
from reelwright.catalogue.expert_files import OTHER, named_expert, names_noise, partner
from reelwright.catalogue.model_folders import as_sources, find_parts
from shared.errors import UserError
from shared.weights.header import read_json

_PARTS = {"high": "transformer", "low": "transformer_low"}


def recognise(path: Path) -> tuple[Definition, list[str]]:
    """That model's definition with the user's files as its sources, and notices about what was assumed."""
    parts = find_parts(path) if path.is_dir() else {"transformer": path}
    config = TransformerConfig.from_path(parts["transformer"])
    if not (kinds := conditionings(config)):
        raise UserError(
            f'"{path}" takes {config.in_channels} channels and makes {config.out_channels}, which no Wan model that '
            "Reelwright knows does (Wan-Fun Control is not supported). Choose another model."
        )
    index = read_json(path / "model_index.json") if (path / "model_index.json").is_file() else {}
    if not isinstance(index, dict):
        raise UserError(f'"{path / "model_index.json"}" is damaged. Download the model again.')
    if not path.is_dir() and not config.image_dim and not config.vace_layers:
        parts = _experts(path)
    candidates = {id: read_definition(file) for id, file in bundled_files().items()}
    wanted = "first_frame" if index.get("expand_timesteps") and "first_frame" in kinds else kinds[0]
    id = max(candidates, key=lambda id: _likeness(candidates[id], config, wanted, "transformer_low" in parts, path))
    base, notices = candidates[id], []
    known = stated_config(base)
    if not {"text_encoder", "vae"} <= parts.keys() and _interface(config) != _interface(known):
        raise UserError(
            f'"{path}" does not fit the text encoder and VAE of any known model. Give its whole Diffusers folder.'
        )
    sources = dict(base.sources)
    has_both = set(_PARTS.values()) <= parts.keys()
    if has_both and not path.is_dir():
        notices.append(
            f'By their names, the experts are "{parts["transformer"].name}" and "{parts[_PARTS["low"]].name}".'
        )
    elif not has_both and base.has_two_experts and known == config and names_noise(path) and not path.is_dir():
        expert = OTHER[str(named_expert(path))]
        notices.append(f'No {expert}-noise file lies beside "{path.name}", so that expert is {id}\'s own.')
    elif not has_both:
        parts = parts if path.is_dir() else {"transformer": path}
        if sources.pop("transformer_low", None):
            notices.append(f'"{path.name}" has no second expert, so it runs every step alone.')
    if not config.image_dim:
        parts.pop("image_encoder", None)
    defaults = base.defaults
    if "transformer_low" in sources | parts:
        ratio = index.get("boundary_ratio")
        boundary = round(ratio * 1000, 6) if isinstance(ratio, int | float) else defaults.boundary or 875.0
        defaults = defaults.model_copy(update={"boundary": boundary})
    if known == config and not base.notice:
        notices.append(f'"{path.name}" is taken for a version of {id}, and gets its defaults.')
    is_alike = known == config and base.has_two_experts == ("transformer_low" in sources | parts)
    changes = {
        "sources": sources | as_sources(parts),
        "defaults": defaults,
        "caches": base.caches if is_alike else None,
    }
    return base.model_copy(update=changes), notices


def _experts(file: Path) -> dict[str, Path]:
    expert, other = named_expert(file), partner(file)
    if expert and other:
        return {_PARTS[expert]: file, _PARTS[OTHER[expert]]: other}
    return {_PARTS[str(expert)] if names_noise(file) else "transformer": file}


def _likeness(
    definition: Definition, config: TransformerConfig, conditioning: str, has_low: bool, path: Path
) -> tuple[bool, ...]:
    known, name = stated_config(definition), path.name.lower()
    is_hinted = bool(definition.hint and definition.hint in name)
    is_miniature = definition.transformer is None  # which only a copy of itself is like
    return (
        known == config if is_miniature else is_hinted or not definition.hint,
        known == config and is_miniature,
        definition.conditioning == conditioning,
        (bool(known.image_dim), bool(known.image_positions)) == (bool(config.image_dim), bool(config.image_positions)),
        definition.has_two_experts == (has_low or (names_noise(path) and not path.is_dir())),
        known == config,
        is_hinted,
    )


def _interface(config: TransformerConfig) -> tuple[int, int]:
    return config.text_dim, config.out_channels
