"""Fits a model's MagCache ratios on its own videos: python -m reelwright.calibrate MODEL PROMPT...

Each prompt is one exact job with the model's defaults. Later jobs on that model find the ratios by themselves.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from reelwright import Job
from reelwright.catalogue.step_cache_constants import VERSION, MagConstants, calibration_file
from reelwright.job.settings import load_settings
from reelwright.plan.backends import subjects_for
from reelwright.plan.trials import read_trials
from reelwright.runner import Runner
from shared.errors import UserError
from shared.files import atomic
from shared.measurements import read_measurements
from shared.monitor import Monitor
from shared.sampling.caches import MagCache, StepCache
from shared.trial.run import measure_missing


def ratios_of(runner: Runner, job: Job) -> Tensor:
    """Runs the job, and returns its MagCache ratios as [2, steps]: conditional, then unconditional.

    A ratio is the norm of a step's residual divided by that of the step before, averaged over tokens.
    """
    subjects = subjects_for(runner.prepare(job).job, runner.machine, read_measurements())
    measure_missing(read_trials(runner.machine), subjects, Monitor())
    task, norms = runner.prepare(job), {}

    def observe(step: int, residuals: list[Tensor]) -> None:
        both = residuals[0], residuals[-1]  # without CFG, the one pass serves as both
        norms[step] = torch.stack([torch.linalg.vector_norm(x, dim=1).float().cpu() for x in both])

    steps, workload = task.job.steps, task.plan.workload
    watching = StepCache(MagCache(0, 0, ()), frozenset(range(steps)), observe)
    workload = replace(workload, approximations=replace(workload.approximations, cache=watching))
    runner.run(replace(task, plan=replace(task.plan, workload=workload)), Monitor())
    if len(norms) < steps:
        raise UserError(f"Only {len(norms)} of {steps} steps ran, as the job resumed or leaves some out. Try again.")
    later = [(norms[step] / norms[step - 1]).nanmean(1) for step in range(1, steps)]
    return torch.stack([torch.ones(2), *later], 1)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("prompts", nargs="+", metavar="prompt")
    for key in ("image", "size", "frames", "steps"):
        parser.add_argument(f"--{key}", help="as in a job")
    parser.add_argument("--threshold", type=float, default=0.12, help="the default cache_threshold")
    parser.add_argument("--most-skips", type=int, default=2, help="in a row")
    parser.add_argument("--retention", type=float, default=0.2, help="the share of first steps that always run")
    parser.add_argument("--output", type=Path, help="another file to write")
    given = vars(parser.parse_args(argv))
    rule = {key: given[key] for key in ("threshold", "most_skips", "retention")}
    MagConstants.parse(rule | {"conditional": [1], "unconditional": [1]})  # validate before the slow jobs
    options = {key: given[key] for key in ("model", "image", "size", "frames", "steps")}
    options |= {"quality": "exact", "attention": "auto", "precision": "auto", "cache": "none"}
    jobs = [Job.parse(options | {"prompt": prompt, "seed": seed}) for seed, prompt in enumerate(given["prompts"])]
    with tempfile.TemporaryDirectory() as outputs:
        runner = Runner(load_settings().changed(output_dir=outputs))
        mean = torch.stack([ratios_of(runner, job) for job in jobs]).mean(0)
        path = given["output"] or calibration_file(runner.prepare(jobs[0]).model)
    conditional, unconditional = ([round(ratio, 5) for ratio in ratios] for ratios in mean.tolist())
    constants = MagConstants.parse(rule | {"conditional": conditional, "unconditional": unconditional})
    origin = f"Fitted by reelwright.calibrate on {given['model']}, with the prompts: {'; '.join(given['prompts'])}."
    document = {"version": VERSION, "origin": origin, "magcache": constants.model_dump(exclude_defaults=True)}
    with atomic(path) as partial:
        partial.write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")
    print(path)


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(f"Error: {error}")
