"""What runs in an actor: a `Runner` for one card, on copies of each job's files."""

import os
import socket
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
import ray

from reelwright.catalogue.model import Model, find_model
from reelwright.catalogue.weight_sources import models_folder
from reelwright.cluster.transfer import Contents, RemoteJob, SentInput, fingerprint, read, write
from reelwright.job.settings import load_settings
from reelwright.output import MovedJob
from reelwright.plan.planner import make_plan
from reelwright.result import Result
from reelwright.runner import Runner, Task
from shared.errors import UserError
from shared.files import remove
from shared.folders import data_folder
from shared.measurements import read_measurements
from shared.memory.plan import GIB
from shared.memory.system import free_ram
from shared.monitor import Monitor

_PLANNED_RAM = 0.85  # of what is free. Ray needs some, and kills a worker once its host is 95 % full


class ClusterWorker:
    def __init__(self, flags: Mapping[str, Any], workers_on_host: int, ram: int | None) -> None:
        """`workers_on_host` counts this worker too. `ram` is the share that one of them found before any had loaded."""
        settings = load_settings().changed(**flags)
        hosts_ram = settings.ram * GIB if settings.ram else free_ram() * _PLANNED_RAM
        self.runner = Runner(settings.changed(ram=(ram or hosts_ram / workers_on_host) / GIB))
        if settings.device != "cpu" and self.runner.machine.device == "cpu":
            raise UserError("Its torch cannot use the GPU that Ray gave it. Check the driver, or use --device cpu.")
        self._scratch, self._monitor, self._stage = _scratch(), Monitor(), ""

    def plan(self, remote_job: RemoteJob) -> tuple[Task, Result]:
        task = self._task(remote_job)
        return task, task.planned()

    def make(self, remote_job: RemoteJob) -> tuple[Result, Contents | None]:
        self._monitor, self._stage = Monitor(on_progress=self._note_stage), ""
        try:
            result = self.runner.attempt(self._task(remote_job), self._monitor)
            return result, read(result.output) if result.output else None
        except UserError as error:
            return Result("failed", error=str(error)), None
        finally:
            self._monitor = Monitor()
            remove(self._scratch / "out")

    def status(self) -> tuple[list[str], str]:
        """Called on another thread, while `make` runs."""
        return list(self._monitor.notices), self._stage

    def close(self) -> None:
        remove(self._scratch)

    def _note_stage(self, stage: str, done: int, total: int) -> None:
        self._stage = f"{stage} {done}/{total}"

    def _task(self, remote_job: RemoteJob) -> Task:
        model = self._model(remote_job)
        places = self._unpack(remote_job.inputs)
        places |= {path: source.location(models_folder()) for path, source in remote_job.hub_loras.items()}
        # An remote_job to plan comes without its media, which a plan does not read.
        copy = remote_job.job.with_paths(lambda path: places.get(path, self._scratch / "absent"))
        job = MovedJob.model_construct(**dict(copy), original=remote_job.job)
        plan = make_plan(job, model, self.runner.machine, read_measurements())
        model = model.for_precision(plan.backends.precision)
        return Task(job, model, plan, list(plan.notices), self._scratch / "out", remote_job.mark)

    def _model(self, remote_job: RemoteJob) -> Model:
        name, folders = remote_job.job.model, self.runner.settings.model_folders
        way_out = "Models are not sent to workers: give every host a copy under the same path or id."
        try:
            model = find_model(name, folders)
        except UserError as error:
            raise UserError(f'model "{name}" is missing or damaged on that host. {way_out}') from error
        if fingerprint(model) != remote_job.fingerprint:
            raise UserError(f'model "{name}" is another model on that host. {way_out}')
        return replace(
            model,
            folders=folders,
            accepts_quantised=remote_job.accepts_quantised,
            loras=tuple(remote_job.hub_loras.values()),
        )

    def _unpack(self, inputs: Mapping[str, SentInput]) -> dict[str, Path]:
        """Keeps the files that the last remote_job shared with this one, and no others."""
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
    """Also clears what killed workers left. Hosts may share the data folder."""
    folder = data_folder() / "ray" / f"on-{socket.gethostname()}"
    for left in folder.glob("*"):
        if left.name.isdecimal() and not psutil.pid_exists(int(left.name)):
            remove(left)
    return folder / str(os.getpid())
