"""What has been downloaded for each model and preset: its size on disk, and its removal."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from reelwright.catalogue.definition import Definition, definition_files, read_definition
from reelwright.catalogue.model import Model, find_model
from reelwright.catalogue.networks import NETWORKS
from reelwright.catalogue.weight_sources import hub_source_of
from reelwright.job.files import preset_files, read_preset
from reelwright.job.options import Job
from reelwright.job.schema import suggest
from reelwright.job.settings import Settings
from shared.errors import UserError
from shared.files import exists
from shared.folders import default_downloads
from shared.monitor import Monitor
from shared.weights.hub import HubSource, remove, total_size


@dataclass(frozen=True)
class SharedPart:
    """A download that stays, because other models need it."""

    source: HubSource
    bytes: int
    needed_by: list[str]


@dataclass(frozen=True)
class Removal:
    """What removing some models frees, and what it keeps."""

    files: list[Path]
    bytes: int
    kept: list[SharedPart]


def bytes_on_disk(model: Model) -> int:
    """The size of all that was downloaded for a model: every precision, shared parts and unfinished files."""
    return total_size(_downloaded_files(hub_sources(model.definition), model.downloads))


def for_planning(path: Path, model: Model) -> Path:
    """The path from which a plan may read a part or a LoRA: its own, or one that does not exist if it is to be fetched.

    What lies there meanwhile is unfinished or damaged. Reading it would fail the job before the download can mend it.
    """
    is_pending = any(source.location(model.downloads) == path for source in model.missing_sources())
    return path / "not downloaded yet" if is_pending else path


def hub_sources(definition: Definition) -> list[HubSource]:
    """Everything on the hub that a model can use, in any precision, with the LoRAs that it brings."""
    parts = [each.source for candidates in definition.sources.values() for each in candidates if each.source]
    return list(dict.fromkeys([*parts, *_lora_sources(definition.defaults)]))


def remove_downloads(names: Sequence[str], settings: Settings, monitor: Monitor, dry_run: bool = False) -> Removal:
    """Deletes what was downloaded for these models or presets, except what another model on this machine needs.

    Only files that a download's receipt names are deleted, so the user's own are never touched.
    """
    root = settings.downloads
    sources = list(dict.fromkeys(source for name in names for source in sources_of(name)))
    needed_by = _needed_by_other_models({name.lower() for name in names}, settings)
    removed = [source for source in sources if source not in needed_by]
    files = sorted(_downloaded_files(removed, root) - _downloaded_files(needed_by, root))
    sizes = {source: total_size(_downloaded_files([source], root)) for source in sources if source in needed_by}
    kept = [SharedPart(source, size, needed_by[source]) for source, size in sizes.items() if size]
    removal = Removal(files, total_size(files), kept)
    if not dry_run:
        for folder in _download_folders(root):
            remove(removed, needed_by, folder, monitor)
    return removal


def removable_bytes(name: str, settings: Settings) -> int:
    """What removing this model's or preset's downloads would free."""
    if not _downloaded_files(sources_of(name), settings.downloads):  # quicker to tell than who else needs them
        return 0
    return remove_downloads([name], settings, Monitor(), dry_run=True).bytes


def folder_change_notice(old: Path, new: Path) -> str | None:
    """Says what becomes of the downloads in the old folder when the setting changes. None if there are none."""
    if old == new or not any(old.glob("*/*/.receipts/*.json")):
        return None
    if old == default_downloads():
        return f'What was downloaded into "{old}" stays there, and is still used.'
    return f'Move the contents of "{old}" into "{new}", or those models will be downloaded again.'


def sources_of(name: str) -> list[HubSource]:
    """The hub sources of the model or the helper network with this id, or the LoRAs of the preset with this name."""
    models = definition_files()
    presets = preset_files()
    if name.lower() in models:
        return hub_sources(read_definition(models[name.lower()]))
    if name.lower() in presets:
        return _lora_sources(read_preset(name)[0])
    if name.lower() in NETWORKS:
        return list(NETWORKS[name.lower()].sources)
    raise UserError(
        f'"{name}" is not the id of a model or a preset, and only their downloads can be removed. '
        f"{suggest(name, [*models, *presets, *NETWORKS])}"
    )


def _needed_by_other_models(removed_ids: set[str], settings: Settings) -> dict[HubSource, list[str]]:
    """For each source, the other models that need it: those whose transformer is here, downloaded or the user's."""
    needed_by: dict[HubSource, list[str]] = {}
    for id in definition_files():
        if id in removed_ids:
            continue
        with suppress(UserError):  # a damaged definition cannot run, so it needs nothing
            model = find_model(id, settings)
            if exists(model.locations["transformer"]):
                for source in hub_sources(model.definition):
                    needed_by.setdefault(source, []).append(id)
    return needed_by


def _lora_sources(job: Job) -> list[HubSource]:
    return [source for lora in job.loras or () if (source := hub_source_of(lora))]


def _download_folders(root: Path) -> list[Path]:
    """The download folder, and the default one if that is another. A link to it is not another."""
    default = default_downloads()
    return [root] if root.resolve() == default.resolve() else [root, default]


def _downloaded_files(sources: Iterable[HubSource], root: Path) -> set[Path]:
    folders = _download_folders(root)
    return {file for source in sources for folder in folders for file in source.files_in(folder)}
