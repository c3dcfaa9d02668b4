"""Settings: the choices that belong to the machine rather than to a video, and the file that stores them."""

import json
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field

from reelwright.job.documents import blaming, read_document, without_version
from reelwright.job.paths import File
from reelwright.job.schema import Schema, listed, one_of
from reelwright.job.values import Attention, Precision
from shared.errors import UserError
from shared.files import atomic
from shared.folders import config_folder, default_downloads, user_path

VERSION = 1
STRATEGIES = ["auto", "ulysses", "ring", "guidance"]
SYSTEMS = ["windows", "linux", "wsl"]  # the systems that can have an NVIDIA card

Offload = Annotated[str, AfterValidator(lambda value: one_of(value, ["auto", "off", "mmgp"]))]
Graphs = Annotated[str, AfterValidator(lambda value: one_of(value, ["auto", "on", "off"]))]
LicenceId = Annotated[str, AfterValidator(lambda value: value.strip().lower())]


class Settings(Schema):
    """The saved settings. Flags of the same names override them for one run."""

    device: Annotated[str, AfterValidator(str.lower)] = Field(
        default="auto", description="auto, cpu, mps, cuda or cuda:N."
    )
    output_dir: File = Field(default="outputs", description="Where videos are saved.")
    model_folders: Annotated[tuple[File, ...], BeforeValidator(listed)] = Field(
        default=(), max_length=32, description="ComfyUI or WanGP installs, searched for models and LoRAs."
    )
    download_dir: File | None = Field(default=None, description="Where models are downloaded to.")
    vram: float | None = Field(
        default=None, gt=0, le=2**20, description="GiB of the card to use, if not all that is free."
    )
    ram: float | None = Field(default=None, gt=0, le=2**20, description="GiB of RAM to use, if not all that is free.")
    offload: Offload = Field(
        default="auto", description="auto streams blocks that do not fit; off refuses; mmgp uses that."
    )
    profile: int = Field(default=4, ge=1, le=5, description="mmgp's profile, 1 to 5, for --offload mmgp.")
    graphs: Graphs = Field(default="auto", description="CUDA graphs: auto (where launches are the limit), on or off.")
    attention: Attention = Field(default="auto", description="The attention mode of jobs that name none.")
    precision: Precision = Field(default="auto", description="The precision of jobs that name none.")
    accept_licences: Annotated[tuple[LicenceId, ...], BeforeValidator(listed)] = Field(
        default=(), max_length=32, description="A model's licence that you have read and accept. It grants no rights."
    )

    @property
    def downloads(self) -> Path:
        """The folder that holds downloaded models and LoRAs."""
        return user_path(self.download_dir) if self.download_dir else default_downloads()

    def job_defaults(self) -> dict[str, Any]:
        """The settings that are also job options, if they were set. The others leave the choice to the model."""
        return self.model_dump(include={"attention", "precision"}, exclude_unset=True)

    def changed(self, **changes: Any) -> Self:
        """A validated copy with these changes."""
        return self.parse(self.model_dump(exclude_unset=True) | changes)


class RankSettings(Settings):
    """`Settings` plus the number of ranks and the parallel strategy, for a run under torchrun. Never saved."""

    ranks: int
    parallel: Annotated[str, AfterValidator(lambda value: one_of(value, STRATEGIES))] = "auto"


class CardSettings(Settings):
    """The settings of a dry run that plans for another machine's card (`--card`). They are never saved."""

    card: str
    system: Annotated[str, AfterValidator(lambda value: one_of(value, SYSTEMS))] | None = None


def settings_file() -> Path:
    return config_folder() / "settings.json"


def load_settings() -> Settings:
    """The saved settings, or the defaults if there is no file."""
    path = settings_file()
    if not path.exists():
        return Settings()
    try:
        with blaming(path):
            return Settings.parse(without_version(read_document(path), VERSION))
    except UserError as error:
        raise UserError(f"{error} Deleting the file restores the default settings.") from error


def save_settings(**changes: Any) -> None:
    """Saves the changes. The file is loaded first, so a damaged or newer one is reported, never overwritten."""
    values = {"version": VERSION} | load_settings().changed(**changes).model_dump(exclude_unset=True)
    try:
        with atomic(settings_file()) as partial:
            partial.write_text(json.dumps(values, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
    except OSError as error:
        raise UserError(f"The settings cannot be saved: {error}. Set REELWRIGHT_HOME to a writable folder.") from error
