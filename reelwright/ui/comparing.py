"""What the Compare tab can vary, and the queueing of a comparison."""

import json
from collections.abc import Sequence
from pathlib import PureWindowsPath

from models.family import Traits
from reelwright.catalogue.definition import definition_files
from reelwright.compare import MAX_RUNS, prepare_comparison, values_to_run
from reelwright.doctor import read_report
from reelwright.job.files import asked_for, layered_loras, preset_files
from reelwright.job.options import PROMPTS, Job
from reelwright.job.sweeps import Sweep, combinations, parse_sweeps, size_of, with_keys
from reelwright.job.values import CACHES, PRECISIONS, QUALITIES, SAMPLERS
from reelwright.queue.comparisons import as_entry
from reelwright.task import Task
from reelwright.ui.app_state import AppState, self_contained
from reelwright.ui.fields import is_switch, label, suits_model
from reelwright.ui.files import naming_uploads
from shared.errors import UserError
from shared.memo import remembering

_USUAL_KEYS = ("attention", "precision", "quality", "steps", "guidance", "sampler", "seed", "prompt", "model", "preset")


def key_choices(job: Job) -> list[tuple[str, str]]:
    """Each key that can be varied, after its label: the usual ones, the strength of each LoRA, and the rest."""
    paths = dict.fromkeys(lora.path for lora in layered_loras(job))
    strengths = [
        (f"Strength of LoRA {number}: {PureWindowsPath(path).stem}", f"loras.{number}")
        for number, path in enumerate(paths, start=1)
    ]
    rest = sorted((label(key), key) for key in Job.model_fields if key not in (*_USUAL_KEYS, "repeat"))
    return [*((label(key), key) for key in _USUAL_KEYS), *strengths, *rest]


def value_choices(app: AppState, key: str, traits: Traits | None = None) -> list[str]:
    """The values of `key` that can be ticked for a model with these traits. Most keys are typed, and have none."""
    if key == "attention":
        rows = read_report(app.runner.machine).attention
        working = [row.name for row in rows if row.status in ("usable", "not measured")]
        return [name for name in working if suits_model(name, traits)]
    if is_switch(key):
        return ["off", "on"]
    lists = {
        "precision": [precision for precision in PRECISIONS if precision != "auto"],
        "quality": QUALITIES,
        "sampler": SAMPLERS,
        "cache": CACHES,
        "model": list(definition_files()),
        "preset": list(preset_files()),
    }
    return list(lists.get(key, ()))


def read_sweep(axes: Sequence[tuple[str, Sequence[str], str]]) -> Sweep:
    """The sweep of the tab's controls. Each axis is a key, or "" for none, its ticked values, and its typed ones."""
    sweep: Sweep = {}
    for key, ticked, typed in axes:
        if key in sweep:
            raise UserError(f"{label(key)} is chosen twice. Choose another second option, or none.")
        if key:
            sweep[key] = [*ticked, *_typed_values(key, typed)]
            if not sweep[key]:
                raise UserError(f"{label(key)} has no values to try. Tick or type at least one.")
    if not sweep:
        raise UserError("Choose an option under Vary.")
    if size_of(sweep) > MAX_RUNS:
        raise UserError(f"That is {size_of(sweep):,} runs, and a comparison holds {MAX_RUNS}. Try fewer values.")
    return sweep


def _typed_values(key: str, typed: str) -> list[object]:
    """Values on lines of their own, or on one line with commas. A prompt's commas are its own."""
    lines = [line.strip() for line in typed.splitlines() if line.strip()]
    if not lines:
        return []
    listed = json.dumps(lines) if len(lines) > 1 or key in PROMPTS else lines[0]
    try:
        [values] = parse_sweeps([f"{key}={listed}"], Job()).values()
    except UserError as error:
        raise UserError(str(error).removeprefix("sweep: ")) from error
    return values


def submit_comparison(app: AppState, job: Job, sweep: Sweep) -> int:
    """Resolves each run as a job of its own, so that a model or a preset brings its own defaults, and queues all."""
    job = job.model_copy(update={"repeat": 1})
    for each in (job, *(with_keys(job, combination) for combination in combinations(sweep))):
        app.path_policy.check(each, app.settings)
    with remembering(), naming_uploads():
        if "preset" in sweep and "model" not in sweep:
            job = _under_presets(job, [with_keys(Job(), {"preset": value}) for value in sweep["preset"]])
        grid = prepare_comparison(app.runner, job, sweep)
        tasks = [run for run in grid.runs.values() if isinstance(run, Task)]
        runs = {
            name: self_contained(run) if isinstance(run, Task) else str(run.error) for name, run in grid.runs.items()
        }
        if not tasks:
            raise UserError(" ".join(f"{name}: {error}" for name, error in runs.items()))
        first, variants = as_entry(values_to_run(app.runner, job, sweep), runs)
        notices = [notice for task in tasks for notice in (*task.notices, *task.download_notices())]
    refusals = [f"{name} will not run: {run}" for name, run in runs.items() if isinstance(run, str)]
    return app.queue.add(first, list(dict.fromkeys([*refusals, *notices])), variants)


def _under_presets(job: Job, presets: Sequence[Job]) -> Job:
    """The job with its model as it would be if each of these were chosen on the form, in place of its own presets.

    A preset that names a model brings it, unless the job has the user's own checkpoint. Any other keeps the job's.
    """
    asked = asked_for(job)
    model = asked.get("model")
    if job.model and job.model.lower() not in definition_files():
        return job
    named = {asked_for(preset).get("model") for preset in presets}
    if named <= {None, model}:
        return job.model_copy(update={"model": model, "model_low": asked.get("model_low")})
    if None in named:
        raise UserError("Some of these presets name another model, and some name none. Compare each kind by itself.")
    return job.model_copy(update={"model": None, "model_low": None})
