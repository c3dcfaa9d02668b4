"""The LoRAs that the picker offers: those in the LoRA folders, and those that presets and models bring."""

from contextlib import suppress
from pathlib import Path

from reelwright.catalogue.definition import read_definitions
from reelwright.catalogue.local_files import list_loras
from reelwright.catalogue.weight_sources import hub_source_of
from reelwright.job.files import preset_files, read_preset
from reelwright.job.lora import Lora
from reelwright.job.settings import Settings
from shared.errors import UserError


def listed_loras(settings: Settings) -> dict[str, Lora]:
    """The LoRAs that the picker offers, by the name that it shows."""
    jobs = [definition.defaults for definition in read_definitions().values()]
    for name in preset_files():
        with suppress(UserError):  # reported when that preset is chosen
            jobs.append(read_preset(name)[0])
    listed = {name: Lora(path=str(path)) for name, path in list_loras(settings).items()}
    for job in jobs:
        for lora in job.loras or ():
            name = f"{lora.repo}/{lora.path}" if lora.repo else lora.path
            listed[name] = lora
    return listed


def listed_name(lora: Lora, listed: dict[str, Lora], downloads: Path) -> str | None:
    """The picker's name for this LoRA, or None if it is not listed."""
    if lora.path in listed and not lora.repo:
        return lora.path
    return next((name for name, known in listed.items() if _place(known, downloads) == _place(lora, downloads)), None)


def _place(lora: Lora, downloads: Path) -> str:
    """Where the LoRA's file is, or will be once it is downloaded."""
    source = hub_source_of(lora)
    return str(source.location(downloads)) if source else lora.path
