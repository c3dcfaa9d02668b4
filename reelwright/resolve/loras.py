"""Finds the files of the LoRAs that a job names, checks that they fit its model, and gives each its expert."""

from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path, PurePosixPath

from reelwright.catalogue.local_files import list_loras, loras_folder
from reelwright.catalogue.lora_copies import renamed_copy
from reelwright.catalogue.model import Model
from reelwright.catalogue.weight_sources import hub_source_of
from reelwright.job.lora import Lora
from reelwright.job.settings import Settings
from reelwright.resolve.hub_loras import check_made_for
from reelwright.resolve.lora_experts import for_one_expert, for_two_experts
from shared.errors import UserError
from shared.files import ends_in, is_file
from shared.folders import user_path
from shared.weights.hub import HubSource


def resolve_loras(
    layers: Sequence[Sequence[Lora]], model: Model, settings: Settings
) -> tuple[list[Lora], tuple[HubSource, ...], list[str]]:
    """Returns the LoRAs with full paths, the hub sources among them, and notices.

    The layers (definition, preset, job) add up. If a later layer names a file again, it replaces the earlier entries.
    """
    owned = list_loras(settings) if any(layers) else {}
    loras: list[Lora] = []
    from_hub: dict[str, HubSource] = {}
    notices: list[str] = []
    for layer in layers:
        located = [_locate(lora, owned, model.downloads, from_hub) for lora in layer]
        for asked, lora in zip(layer, located, strict=True):
            if asked.repo:
                notices += check_made_for(asked, model, is_on_disk=is_file(Path(lora.path)))
        replaced = {lora.path for lora in located}
        loras = [lora for lora in loras if lora.path not in replaced] + located
    loras, expert_notices = (
        for_two_experts(loras) if model.definition.has_two_experts else for_one_expert(loras, model.id)
    )
    notices = [*dict.fromkeys(notices), *expert_notices]
    for path in dict.fromkeys(lora.path for lora in loras):
        if path not in from_hub or from_hub[path].is_on_disk(model.downloads):
            notices += model.spec.inspect_lora(Path(path)).notices
    return loras, tuple(from_hub.values()), notices


def _locate(lora: Lora, owned: dict[str, Path], downloads: Path, from_hub: dict[str, HubSource]) -> Lora:
    """The LoRA with its full path. If it comes from the hub, its source is added to `from_hub`."""
    source = hub_source_of(lora)
    if source:
        download = source.location(downloads)
        copies = _ending_in(lora.path, owned)
        if copies:
            path = copies[0]
        elif source.is_on_disk(downloads):  # a batch knows its finished videos by this path
            path = download
        else:
            path = renamed_copy(lora, owned.values()) or download
        if path == download:
            from_hub[str(path)] = source
    elif lora.path in from_hub or is_file(user_path(lora.path)):
        path = user_path(lora.path)
    else:
        path = _find_by_name(lora.path, owned)
    return Lora(path=str(path), strength=lora.strength, expert=lora.expert)


def _ending_in(name: str, owned: dict[str, Path]) -> list[Path]:
    """The files whose paths end in the name, with or without their suffix. Links to one file count once."""
    matches = {path.resolve(): path for path in owned.values() if ends_in(path, name)}
    return list(matches.values())


def _find_by_name(name: str, owned: dict[str, Path]) -> Path:
    """The one file in the LoRA folders that a name means."""
    matches = [owned[name]] if name in owned else _ending_in(name, owned)
    if len(matches) > 1:
        raise UserError(f'lora "{name}" could be "{matches[0]}" or "{matches[1]}". Give more of its path.')
    if not matches:
        names_by_stem = {path.stem: known for known, path in owned.items()}
        if close := get_close_matches(PurePosixPath(name[:200]).stem, names_by_stem, n=1):
            advice = f'Did you mean "{names_by_stem[close[0]]}"?'
        else:
            advice = f'Put it in "{loras_folder()}", or name its ComfyUI or WanGP install with --model-folder.'
        raise UserError(f'lora "{name}" is not a file, nor in a LoRA folder. {advice}')
    return matches[0]
