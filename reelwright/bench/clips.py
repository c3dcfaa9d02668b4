"""One short clip of a real model, made at quality `exact` and at `fast` from one seed."""

from dataclasses import replace
from math import sqrt

from reelwright.catalogue.model import Model, default_model, find_model
from reelwright.compare import Comparison, compare_tasks
from reelwright.job.files import read_preset
from reelwright.job.options import Job, ResolvedJob
from reelwright.plan.planner import make_plan
from reelwright.result import Result
from reelwright.runner import Runner, Task, checked
from shared.errors import UserError
from shared.folders import DEFAULTS
from shared.measurements import read_measurements
from shared.monitor import Monitor

PROMPT = "A glossy red ball rolls to the left across a green lawn, under a blue sky with white clouds. Fixed camera."
DEMO_PROMPT = "a red circle moving left"
FIRST_IMAGE, LAST_IMAGE = DEFAULTS / "bench" / "first.png", DEFAULTS / "bench" / "last.png"  # they show the prompt
WIDTH, HEIGHT, MOST_FRAMES, MOST_STEPS = 832, 480, 17, 20


def prepare_clip(runner: Runner, wanted: Job) -> Task:
    """The fast clip's task: `wanted`, with a prompt, images and a small size wherever it states none."""
    preset = read_preset(wanted.preset)[0] if wanted.preset else Job()
    name = wanted.model or preset.model or default_model(runner.machine.device)
    model = find_model(name, runner.settings.model_folders)
    # `auto` takes no 8-bit path on a CPU, so there the twins are asked for by name.
    eight_bits = "int8" if runner.machine.device == "cpu" else "auto"
    fixed = {
        "quality": "fast",
        "attention": "auto" if model.config.gated else eight_bits,
        "precision": eight_bits,
        "format": "mp4",
        "name": _clip_name("fast"),
    }
    options = {"seed": 0} | _inputs(model) | wanted.given() | fixed
    usual, _, _ = checked(Job.parse(options), runner.settings, runner.machine.device)
    return runner.prepare(Job.parse(_shortened(usual, model, own_image=bool(wanted.image)) | options))


def make_clips(runner: Runner, fast: Task, monitor: Monitor) -> Comparison:
    """Both clips come from the fast job's files, so that `exact` does not download a second, finer set."""
    fast.model.files(monitor)
    attention = fast.job.attention if fast.model.config.gated else "auto"
    changes = {"quality": "exact", "attention": attention, "precision": "auto", "name": _clip_name("exact")}
    job = fast.job.model_copy(update=changes)
    exact: Task | Result
    try:
        exact = replace(fast, job=job, plan=make_plan(job, fast.model, runner.machine, read_measurements()))
    except UserError as error:
        exact = Result("failed", error=str(error))
    return compare_tasks(runner, "quality", {"exact": exact, "fast": fast}, monitor)


def _clip_name(quality: str) -> str:
    return f"bench_{{date}}_{{time}}_{quality}"


def _inputs(model: Model) -> dict[str, str]:
    inputs = {"prompt": DEMO_PROMPT if model.vocabulary else PROMPT}
    if model.definition.conditioning in ("image", "vace"):
        inputs["image"] = str(FIRST_IMAGE)
    if model.config.image_positions:
        inputs["end_image"] = str(LAST_IMAGE)
    return inputs


def _shortened(usual: ResolvedJob, model: Model, own_image: bool) -> dict[str, str | int]:
    """The model's usual size, length and steps, cut down to what a small card makes in minutes."""
    width, height = usual.width, usual.height
    if (scale := sqrt(WIDTH * HEIGHT / (width * height))) < 1:
        multiple = model.definition.size_multiple
        scaled = (max(int(side * scale) // multiple, 1) * multiple for side in (width, height))
        width, height = scaled if own_image else (WIDTH, HEIGHT)
    return {
        "size": f"{width}x{height}",
        "frames": min(usual.frames, MOST_FRAMES),
        "steps": min(usual.steps, MOST_STEPS),
    }
