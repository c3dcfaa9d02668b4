"""The state that every tab and the API share."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from reelwright.catalogue.model import DEMO
from reelwright.job.lora import Lora
from reelwright.job.options import Job
from reelwright.job.settings import Settings, save_settings
from reelwright.job.sweeps import repeated
from reelwright.output import check_writable
from reelwright.queue.store import Queue
from reelwright.queue.supervisor import Supervisor
from reelwright.runner import Runner
from reelwright.task import Task
from reelwright.ui.files import naming_uploads
from reelwright.ui.path_policy import PathPolicy
from shared.errors import UserError
from shared.folders import user_path
from shared.memo import remembering

FOLDER_SETTINGS = ("output_dir", "model_folders", "download_dir")


class AppState:
    """The settings, the queue and its worker. Every job is checked here before it is queued."""

    def __init__(self, settings: Settings, is_remote: bool) -> None:
        self.runner = Runner(settings)  # only for planning; the worker process runs the jobs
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
        """Checks that this user may name the job's paths, then validates and plans it."""
        self.path_policy.check(job, self.settings)
        with naming_uploads():
            return self.runner.prepare(job)

    def settings_problem(self) -> str | None:
        """Why not even the demo would run under the settings, or None if it would."""
        try:
            self.runner.prepare(Job(model=DEMO, prompt="a"))
        except UserError as error:
            return f"Jobs cannot run with these settings. {error}"
        return None

    def submit(self, job: Job) -> int:
        """Queues a job, as often as it is repeated. Returns the first one's id."""
        return self.submit_all([job])[0]

    def submit_all(self, jobs: Sequence[Job]) -> list[int]:
        """Queues the jobs and their repeats, and returns their ids. If one is refused, none is queued."""
        with remembering():
            tasks = [self.prepare(each) for job in jobs for each in self.repeats_of(job)]
        return self.queue.add_all([(self_contained(task), task.notices) for task in tasks])

    def repeats_of(self, job: Job) -> list[Job]:
        self.path_policy.check(job, self.settings)  # first, since the job's presets are read
        return repeated(job)

    def edit(self, id: int, job: Job) -> None:
        """Replaces a job in the queue."""
        if self.queue.get(id).variants:
            raise UserError(f"Job {id} is a comparison, which cannot be edited. Run another from the Compare tab.")
        task = self.prepare(job)
        self.queue.edit(id, self_contained(task), task.notices)

    def change_settings(self, **changes: Any) -> None:
        """Validates and saves the changes, and applies them from the next job on."""
        if self.path_policy.is_remote and changes.keys() & FOLDER_SETTINGS:
            raise UserError("Folders cannot be changed while the page is shared. Give them as flags when starting it.")
        runner = Runner(self.settings.changed(**changes))
        idle = self._idle_machine
        if "output_dir" in changes:
            check_writable(user_path(runner.settings.output_dir))
        if runner.machine.device == idle.device and not runner.settings.vram and not idle.budget.unified:
            # Plan with the VRAM that was free at the start: what our own worker holds now is available to the next job.
            runner.machine = replace(runner.machine, budget=replace(runner.machine.budget, vram=idle.budget.vram))
        save_settings(**changes)
        self.runner = runner
        self.supervisor.use(runner.settings)


def self_contained(task: Task) -> Job:
    """The resolved job, with each hub LoRA's repo put back, since the worker may still have to download it."""
    sources = {str(source.location(task.model.downloads)): source for source in task.model.loras}

    def from_the_hub(lora: Lora) -> Lora:
        source = sources.get(lora.path)
        return (
            lora.model_copy(update={"repo": source.repo, "path": source.path, "bytes": source.bytes})
            if source
            else lora
        )

    def with_repos(job: Job) -> Job:
        loras = job.loras and tuple(map(from_the_hub, job.loras))
        return job.model_copy(update={"loras": loras, "shots": job.shots and tuple(map(with_repos, job.shots))})

    return with_repos(task.job)
