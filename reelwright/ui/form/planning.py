"""What the form says before its job is queued: whether it fits, its download, and its notices."""

from dataclasses import dataclass, field

from models.family import Licence
from reelwright.job.files import asked_for
from reelwright.job.options import Job
from reelwright.resolve.options import draws_seed
from reelwright.task import Task
from reelwright.ui import markup
from reelwright.ui.form.offers import download_bytes
from reelwright.ui.form.reading import Reading
from shared.attention.modes import cannot_run, modes
from shared.errors import UserError


@dataclass
class Verdict:
    """The plan of the form's first job, or what stands in its way."""

    count: int = 1  # of the videos that Generate would queue
    download: int | None = None  # bytes
    missing: str | None = None  # asks for an input
    refusal: str | None = None
    licence: Licence | None = None  # one that is still to be accepted
    task: Task | None = None
    facts: str = ""
    notices: list[str] = field(default_factory=list)


def verdict_on(reading: Reading) -> Verdict:
    verdict = Verdict(missing=reading.missing_input())
    licence = reading.traits.licence if reading.traits else None
    if licence and licence.id not in reading.app.settings.accept_licences:
        verdict.licence = licence
    try:
        verdict.count = reading.count()
        job = reading.first_job()
        check_attention(reading)
        if not (verdict.missing or verdict.licence):
            _plan(verdict, reading, reading.app.repeats_of(job)[0])
    except UserError as error:
        verdict.refusal = str(error)
    if not verdict.task and reading.model:
        presets = [name for name, preset in reading.presets.items() if preset.loras]
        verdict.download = download_bytes(reading.app, reading.model, Job.parse({"preset": presets or None}))
    return verdict


def planned(reading: Reading, job: Job) -> Task:
    """Plans a job that may have no prompt yet."""
    reading.app.path_policy.check(job, reading.app.settings)
    asked = asked_for(job)
    has_prompt = asked.get("prompt") or asked.get("window_prompts")
    return reading.app.prepare(job if has_prompt else job.model_copy(update={"prompt": "a"}))


def check_attention(reading: Reading) -> None:
    """Refuses a mode whose package is missing. A plan would not, before the worker has tried the mode."""
    name = reading.state.text("attention") or reading.inherited("attention").value
    if name in modes() and not modes()[name].installed():
        raise UserError(reading.app.path_policy.worded(cannot_run(name, "its package is not installed")))


def _plan(verdict: Verdict, reading: Reading, job: Job) -> None:
    verdict.task = task = planned(reading, job)
    seed = None if draws_seed(job, task.model) else task.job.seed  # a random one is drawn again when it is queued
    verdict.facts = markup.facts(task.job.given() | {"model": None, "seed": seed, "frames": task.storyboard.frames})
    finishing = sum(source.bytes_to_fetch(task.model.downloads) for source in task.finishing.missing_sources())
    verdict.download = task.model.download_bytes() + finishing
    verdict.notices = task.planned().notices
