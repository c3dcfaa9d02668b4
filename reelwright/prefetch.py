"""Downloads ahead of time what a job would download, for the `download` command and the Models tab."""

from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from reelwright.catalogue.definition import definition_files
from reelwright.catalogue.downloads import hub_sources
from reelwright.catalogue.finishing_weights import downloads_for
from reelwright.catalogue.library import open_library
from reelwright.catalogue.model import Model, default_model, find_model
from reelwright.catalogue.networks import NETWORKS
from reelwright.job.documents import blaming, read_document
from reelwright.job.files import asked_for, preset_files
from reelwright.job.options import Job
from reelwright.job.schema import suggest
from reelwright.job.settings import Settings
from reelwright.job.values import sides_of
from reelwright.plan.backends import choose
from reelwright.plan.machine import Machine
from reelwright.runner import checked
from shared.errors import UserError
from shared.files import exists, is_file
from shared.folders import user_path
from shared.measurements import read_measurements
from shared.monitor import Monitor
from shared.weights.hub import HubSource, download

_KEYS_OF_A_DEFINITION = {"base", "sources", "folder"}


@dataclass(frozen=True)
class Needs:
    """The weights that a model, a preset or a helper network needs on this machine, fetched or not."""

    model: Model | None  # with the files for this machine's precision, and with a preset's LoRAs
    networks: list[HubSource]
    notices: list[str]
    root: Path  # the download folder

    def missing(self) -> dict[HubSource, int]:
        """Each download that is not finished, and the bytes that it has still to fetch."""
        sources = [*(self.model.missing_sources() if self.model else ()), *self._missing_networks()]
        return {source: source.bytes_to_fetch(self.root) for source in sources}

    def fetch(self, monitor: Monitor) -> None:
        """Downloads what is missing, and checks the model's parts."""
        if self.model:
            self.model.files(monitor)
        if networks := self._missing_networks():
            download(networks, self.root, monitor)

    def verify(self, monitor: Monitor) -> None:
        """Compares finished downloads with the hub's checksums, and replaces the files that differ."""
        for source in [*(_in_use(self.model) if self.model else ()), *self.networks]:
            if source.is_on_disk(self.root):
                download([source], source.home(self.root), monitor, verify=True)

    def _missing_networks(self) -> list[HubSource]:
        return [source for source in self.networks if not source.is_on_disk(self.root)]


def needs_of(name: str, options: Job, settings: Settings, machine: Machine) -> Needs:
    """What a job needs that has these options, and this model, preset or helper network."""
    if network := NETWORKS.get(name.lower()):
        return Needs(None, downloads_for(network.job, settings), [], settings.downloads)
    job = _job_for(name, options, settings)
    model, notices = _model_as_a_job_uses_it(job, settings, machine)
    return Needs(model, downloads_for(Job.parse(asked_for(job)), settings), notices, settings.downloads)


def _job_for(name: str, flags: Job, settings: Settings) -> Job:
    """The flags, with `name` as the model or as the preset, whichever it is."""
    if _is_preset(name, settings):
        return Job.parse(flags.given() | {"preset": name})
    if flags.model:
        raise UserError(f'"{name}" is a model, and --model names another. Use --model only with a preset.')
    return Job.parse(flags.given() | {"model": name})


def _is_preset(name: str, settings: Settings) -> bool:
    """Whether a name or a path means a preset, rather than a model."""
    models = definition_files()
    presets = preset_files()
    if name.lower() in models:
        return False
    if name.lower() in presets:
        return True
    path = user_path(name)
    if not (exists(path) or open_library(settings.model_folders, settings.downloads).find_checkpoint(name)):
        raise UserError(f'"{name}" is not a model, a preset or a file. {suggest(name, [*models, *presets, *NETWORKS])}')
    if path.suffix.lower() not in (".json", ".toml") or not is_file(path):
        return False
    with blaming(path):
        document = read_document(path)
    return not (isinstance(document, dict) and document.keys() & _KEYS_OF_A_DEFINITION)


def _model_as_a_job_uses_it(job: Job, settings: Settings, machine: Machine) -> tuple[Model, list[str]]:
    """The job's model, with the files that this machine's precision takes, and notices.

    The job is resolved like any other, so the two cannot disagree. It is not fitted to memory: a size that is too
    large for the card is no reason to refuse the download.
    """
    asked = asked_for(job)
    model = find_model(asked.get("model") or default_model(machine.device), settings, asked.get("model_low"))
    with TemporaryDirectory() as folder:
        completed = Job.parse(_placeholders(model, asked, Path(folder)) | job.given())
        resolved, model, notices = checked(completed, settings, machine.device)
    return model.for_precision(choose(resolved, machine, read_measurements()).precision), notices


def _placeholders(model: Model, asked: dict[str, Any], folder: Path) -> dict[str, str]:
    """A prompt, and the blank inputs without which the model's job would be refused. They change no download."""
    from PIL import Image

    traits = model.spec.traits
    size = str(asked.get("size") or model.definition.defaults.size)
    blank = str(folder / "blank.png")
    Image.new("L", sides_of(size)).save(blank)
    values = {"prompt": "a", "size": size}
    if traits.needs_first_frame and "continue_from" not in asked:
        values["image"] = blank
    if traits.needs_last_frame:
        values["end_image"] = blank
    if "driving_video" in traits.inputs:
        values |= {"image": blank, "driving_video": str(folder)}  # a folder of frames is a video
    return {key: value for key, value in values.items() if key not in asked}


def _in_use(model: Model) -> list[HubSource]:
    """The model's parts and LoRAs that come from the hub, and that the job would use."""
    places = model.locations.values()
    parts = [source for source in hub_sources(model.definition) if source.location(model.downloads) in places]
    return [*parts, *model.loras]
