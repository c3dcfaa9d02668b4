"""The worker that runs inside a Ray actor."""

import os
import socket
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
import ray

from reelwright.catalogue.model import Model, find_model
from reelwright.cluster.transfer import Contents, RemoteJob, SentInput, fingerprint, read, write
from reelwright.job.settings import load_settings
from reelwright.output import MovedJob
from reelwright.result import Result
from reelwright.runner import Runner, sound_of
from reelwright.task import Task
from shared.errors import UserError
from shared.files import remove
from shared.folders import data_folder
from shared.memory.plan import GIB
from shared.memory.system import free_ram
from shared.monitor import Monitor

_PLANNED_RAM = 0.85  # of what is free. Ray needs some, and kills a worker once its host is 95 % full


class ClusterWorker:
    """A `Runner` for one card, which works on local copies of each job's files."""

    def __init__(self, flags: Mapping[str, Any], workers_on_host: int, ram: int | None) -> None:
        """`ram` is each worker's share in bytes, as the host's first worker measured it before any had loaded a model.
        It is None for that first worker.
        """
        settings = load_settings().changed(**flags)
        hosts_ram = settings.ram * GIB if settings.ram else free_ram() * _PLANNED_RAM
        self.runner = Runner(settings.changed(ram=(ram or hosts_ram / workers_on_host) / GIB))
        if settings.device != "cpu" and self.runner.machine.device == "cpu":
            raise UserError("Its torch cannot use the GPU that Ray gave it. Check the driver, or use --device cpu.")
        self._scratch = _scratch()
        self._monitor = Monitor()
        self._stage = ""

    def plan(self, remote_job: RemoteJob) -> tuple[Task, Result]:
        """Plans a job for this card, and returns its task and its dry run's result."""
        task = self._task(remote_job, is_only_planned=True)
        return task, task.planned()

    def make(self, remote_job: RemoteJob) -> tuple[Result, Contents | None]:
        """Runs a job, and returns its result and, unless it failed, its video."""
        self._monitor = Monitor(on_progress=self._note_stage)
        self._stage = ""
        try:
            result = self.runner.attempt(self._task(remote_job), self._monitor)
            return result, read(result.output) if result.output else None
        except UserError as error:
            return Result("failed", error=str(error)), None
        finally:
            self._monitor = Monitor()
            remove(self._scratch / "out")

    def status(self) -> tuple[list[str], str]:
        """The running job's notices and stage. It is called on another thread, while `make` runs."""
        return list(self._monitor.notices), self._stage

    def close(self) -> None:
        remove(self._scratch)

    def _note_stage(self, stage: str, done: int, total: int) -> None:
        self._stage = f"{stage} {done}/{total}"

    def _task(self, remote_job: RemoteJob, is_only_planned: bool = False) -> Task:
        """Points the job at this host's copies of its files, and plans it."""
        model = self._model(remote_job)
        places = self._unpack(remote_job.inputs)
        places |= {path: source.location(model.downloads) for path, source in remote_job.hub_loras.items()}
        # A job that is only to be planned comes without its images, videos and sound.
        copy = remote_job.job.with_paths(lambda path: places.get(path, self._scratch / "absent"))
        job = MovedJob.model_construct(**dict(copy), original=remote_job.job)
        task = self.runner.plan(job, model, () if is_only_planned else sound_of(job, model)[0])
        return replace(task, output_folder=self._scratch / "out", mark=remote_job.mark, weights=remote_job.weights)

    def _model(self, remote_job: RemoteJob) -> Model:
        """This host's copy of the job's model, which must match the sender's."""
        name = remote_job.job.model
        way_out = "Models are not sent to workers: give every host a copy under the same path or id."
        try:
            model = find_model(name, self.runner.settings, remote_job.job.model_low)
        except UserError as error:
            raise UserError(f'model "{name}" is missing or damaged on that host. {way_out}') from error
        if fingerprint(model) != remote_job.fingerprint:
            raise UserError(f'model "{name}" is another model on that host. {way_out}')
        return replace(
            model,
            attention=remote_job.job.attention,
            accepts_quantised=remote_job.accepts_quantised,
            loras=tuple(remote_job.hub_loras.values()),
        )

    def _unpack(self, inputs: Mapping[str, SentInput]) -> dict[str, Path]:
        """Writes the inputs to disk, and maps the sender's paths to them. Other jobs' inputs are deleted."""
        folder = self._scratch / "in"
        places = {path: folder / sent.contents.hex() / sent.name for path, sent in inputs.items()}
        for stale in set(folder.glob("*")) - {place.parent for place in places.values()}:
            remove(stale)
        try:
            for path, place in places.items():
                if not place.exists():
                    write(ray.get(inputs[path].contents), place.parent)
        except OSError as error:
            remove(folder)
            raise UserError(f'The inputs cannot be written in "{folder}": {error}. Free some space.') from error
        return places


def _scratch() -> Path:
    """This process's temporary folder. Also deletes those of dead workers on this host.

    The host's name is in the path, since hosts may share the data folder.
    """
    folder = data_folder() / "ray" / f"on-{socket.gethostname()}"
    for other in folder.glob("*"):
        if other.name.isdecimal() and not psutil.pid_exists(int(other.name)):
            remove(other)
    return folder / str(os.getpid())
