"""What every tab and the API share: the settings, the queue, and the checks on the way into it."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from reelwright.catalogue.model import DEMO
from reelwright.catalogue.weight_sources import models_folder
from reelwright.compare import prepare_comparison
from reelwright.job.options import Job
from reelwright.job.settings import Settings, save_settings
from reelwright.output import check_writable
from reelwright.queue.entry import Variants
from reelwright.queue.store import Queue
from reelwright.queue.supervisor import Supervisor
from reelwright.runner import Runner, Task
from reelwright.ui.files import naming_uploads
from reelwright.ui.path_policy import PathPolicy
from shared.errors import UserError
from shared.folders import user_path

FOLDER_SETTINGS = ("output_dir", "model_folders")


class AppState:
    def __init__(self, settings: Settings, is_remote: bool) -> None:
        self.runner = Runner(settings)  # only plans: running is the worker's
        self.queue = Queue()
        self.supervisor = Supervisor(self.queue, settings)
        self.path_policy = PathPolicy(is_remote)
        self._idle_machine = Runner(settings.changed(vram=None)).machine

    @property
    def settings(self) -> Settings:
        return self.runner.settings

    @property
    def outputs(self) -> Path:
        return user_path(self.settings.output_dir)

    def prepare(self, job: Job) -> Task:
        self.path_policy.check(job, self.settings)
        with naming_uploads():
            return self.runner.prepare(job)

    def obstacle(self) -> str | None:
        """Why not even the demo would run under the settings."""
        try:
            self.runner.prepare(Job(model=DEMO, prompt="a"))
        except UserError as error:
            return f"Jobs cannot run with these settings. {error}"
        return None

    def submit(self, job: Job, variants: Variants | None = None) -> int:
        task = self.prepare(job)
        if variants:
            prepare_comparison(self.runner, task.job, variants.key, variants.values)
        return self.queue.add(_self_contained(task), task.notices, variants)

    def edit(self, id: int, job: Job) -> None:
        task = self.prepare(job)
        self.queue.edit(id, _self_contained(task), task.notices)

    def change_settings(self, **changes: Any) -> None:
        if self.path_policy.is_remote and changes.keys() & FOLDER_SETTINGS:
            raise UserError("Folders cannot be changed while the page is shared. Give them as flags when starting it.")
        runner, idle = Runner(self.settings.changed(**changes)), self._idle_machine
        if "output_dir" in changes:
            check_writable(user_path(runner.settings.output_dir))
        if runner.machine.device == idle.device and not runner.settings.vram and not idle.budget.unified:
            # By now our own worker may fill the card, and what it holds is there for the next job.
            runner.machine = replace(runner.machine, budget=replace(runner.machine.budget, vram=idle.budget.vram))
        save_settings(**changes)
        self.runner = runner
        self.supervisor.use(runner.settings)


def _self_contained(task: Task) -> Job:
    """Resolving leaves a LoRA from the hub as a mere path. The worker may still have to download it."""
    sources = {str(source.location(models_folder())): source for source in task.model.loras}
    loras = tuple(
        lora.model_copy(update={"repo": source.repo, "path": source.path, "bytes": source.bytes})
        if (source := sources.get(lora.path))
        else lora
        for lora in task.job.loras
    )
    return task.job.model_copy(update={"loras": loras})
