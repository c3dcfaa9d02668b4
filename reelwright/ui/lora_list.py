"""The LoRAs that the picker offers: those in the LoRA folders, and those that presets and models bring."""

from contextlib import suppress

from reelwright.catalogue.definition import read_definitions
from reelwright.catalogue.local_files import list_loras
from reelwright.catalogue.weight_sources import models_folder
from reelwright.job.files import preset_files, read_preset
from reelwright.job.options import Lora
from reelwright.job.settings import Settings
from shared.errors import UserError


def listed_loras(settings: Settings) -> dict[str, Lora]:
    jobs = [definition.defaults for definition in read_definitions().values()]
    for name in preset_files():
        with suppress(UserError):  # reported when that preset is chosen
            jobs.append(read_preset(name)[0])
    owned = {name: Lora(path=str(path)) for name, path in list_loras(settings).items()}
    brought = (lora for job in jobs for lora in job.loras or ())
    return owned | {f"{lora.repo}/{lora.path}" if lora.repo else lora.path: lora for lora in brought}


def listed_name(lora: Lora, listed: dict[str, Lora]) -> str | None:
    if lora.path in listed and not lora.repo:
        return lora.path
    return next((name for name, known in listed.items() if _place(known) == _place(lora)), None)


def _place(lora: Lora) -> str:
    return str(models_folder() / lora.repo / lora.path) if lora.repo else lora.path
