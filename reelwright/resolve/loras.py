"""From the LoRAs that a job names to files that fit its model, each with its expert."""

from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path, PurePosixPath

from models.wan.lora import inspect_lora
from reelwright.catalogue.expert_files import are_pair, named_expert, names_noise, partner
from reelwright.catalogue.local_files import list_loras, loras_folder
from reelwright.catalogue.model import Model
from reelwright.catalogue.weight_sources import WeightSource, models_folder
from reelwright.job.options import Lora
from reelwright.job.settings import Settings
from shared.errors import UserError
from shared.files import is_file
from shared.folders import user_path
from shared.weights.hub import HubSource


def resolve_loras(
    layers: Sequence[Sequence[Lora]], model: Model, settings: Settings
) -> tuple[list[Lora], tuple[HubSource, ...], list[str]]:
    """The layers add up, and a later one's entries for a file replace an earlier one's.

    Also returns the sources of those that come from the hub, and notices.
    """
    owned = list_loras(settings) if any(layers) else {}
    loras: list[Lora] = []
    hub: dict[str, HubSource] = {}
    for layer in layers:
        found = [_found(lora, owned, hub) for lora in layer]
        loras = [lora for lora in loras if lora.path not in {later.path for later in found}] + found
    if model.definition.has_two_experts:
        loras, notices = _with_experts(loras)
    else:
        notices = [
            f'{model.id} has one expert, so lora "{Path(lora.path).name}" serves every step.'
            for lora in loras
            if lora.expert
        ]
        loras = [lora.model_copy(update={"expert": None}) for lora in loras]
    for path in dict.fromkeys(lora.path for lora in loras):
        if path not in hub or hub[path].is_on_disk(models_folder()):
            notices += inspect_lora(Path(path), model.config).notices
    return loras, tuple(hub.values()), notices


def _found(lora: Lora, owned: dict[str, Path], hub: dict[str, HubSource]) -> Lora:
    if source := lora.repo and WeightSource(repo=lora.repo, path=lora.path, bytes=lora.bytes).source:
        path = next(iter(_named(lora.path, owned)), source.location(models_folder()))
        if path == source.location(models_folder()):
            hub[str(path)] = source
    elif lora.path in hub or is_file(user_path(lora.path)):
        path = user_path(lora.path)
    else:
        path = _by_name(lora.path, owned)
    return Lora(path=str(path), strength=lora.strength, expert=lora.expert)


def _named(name: str, owned: dict[str, Path]) -> list[Path]:
    """The files whose paths end in the name, with or without its suffix."""
    tail = "/" + name.replace("\\", "/").lower()
    paths = [
        path for path in owned.values() if any(_lowered(one).endswith(tail) for one in (path, path.with_suffix("")))
    ]
    return list({path.resolve(): path for path in paths}.values())


def _lowered(path: Path) -> str:
    return path.as_posix().lower()


def _by_name(name: str, owned: dict[str, Path]) -> Path:
    matches = [owned[name]] if name in owned else _named(name, owned)
    if len(matches) > 1:
        raise UserError(f'lora "{name}" could be "{matches[0]}" or "{matches[1]}". Give more of its path.')
    if not matches:
        stems = {path.stem: known for known, path in owned.items()}
        close = get_close_matches(PurePosixPath(name[:200]).stem, stems, n=1)
        way_out = f'Put it in "{loras_folder()}", or name its ComfyUI or WanGP install with --model-folder.'
        way_out = f'Did you mean "{stems[close[0]]}"?' if close else way_out
        raise UserError(f'lora "{name}" is not a file, nor in a LoRA folder. {way_out}')
    return matches[0]


def _with_experts(loras: list[Lora]) -> tuple[list[Lora], list[str]]:
    given, placed, notices = [Path(lora.path) for lora in loras], [], []
    for lora in loras:
        path = Path(lora.path)
        if lora.expert or not (expert := named_expert(path)):
            placed.append(lora)
            continue
        is_paired = any(are_pair(path, other) for other in given)
        other = None if is_paired else partner(path)
        if not (is_paired or other or names_noise(path)):
            placed.append(lora)
            notices.append(f'lora "{path.name}" has no partner, so it serves both experts. To change that, set expert.')
            continue
        placed.append(lora.model_copy(update={"expert": expert}))
        notices.append(f'lora "{path.name}" serves the {expert}-noise expert, as its name says.')
        if other:
            placed.append(Lora(path=str(other), strength=lora.strength, expert=named_expert(other)))
            notices.append(f'Its partner "{other.name}" was added for the {named_expert(other)}-noise expert.')
    return placed, notices
