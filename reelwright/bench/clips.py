"""One short clip of a real model, made at quality `exact` and at `fast` from one seed."""

from dataclasses import replace
from math import sqrt

from reelwright.catalogue.model import Model, default_model, find_model
from reelwright.compare import Comparison, Grid, run_grid
from reelwright.job.files import asked_for
from reelwright.job.options import Job, ResolvedJob
from reelwright.plan.planner import make_plan
from reelwright.result import Result
from reelwright.runner import Runner, checked
from reelwright.task import Task
from shared.errors import UserError
from shared.folders import DEFAULTS
from shared.measurements import read_measurements
from shared.monitor import Monitor

PROMPT = "A glossy red ball rolls to the left across a green lawn, under a blue sky with white clouds. Fixed camera."
DEMO_PROMPT = "a red circle moving left"
# Drawings of the prompt, for models that need images.
FIRST_IMAGE = DEFAULTS / "bench" / "first.png"
LAST_IMAGE = DEFAULTS / "bench" / "last.png"
WIDTH, HEIGHT = 832, 480
MOST_FRAMES = 17
MOST_STEPS = 20


def prepare_clip(runner: Runner, wanted: Job) -> Task:
    """Plans the clip at quality `fast`: the job `wanted`, with a prompt, images and a small size if it has none."""
    name = asked_for(wanted).get("model") or default_model(runner.machine.device)
    model = find_model(name, runner.settings)
    # `auto` picks no 8-bit path on a CPU, so there `int8` is named, which runs in plain PyTorch.
    eight_bits = "int8" if runner.machine.device == "cpu" else "auto"
    fixed = {
        "quality": "fast",
        "attention": "auto" if model.spec.traits.trained_attention else eight_bits,
        "precision": eight_bits,
        "format": "mp4",
        "name": _clip_name("fast"),
    }
    options = {"seed": 0} | _inputs(model) | wanted.given() | fixed
    usual, _, _ = checked(Job.parse(options), runner.settings, runner.machine.device)
    return runner.prepare(Job.parse(_shortened(usual, model, own_image=bool(wanted.image)) | options))


def make_clips(runner: Runner, fast: Task, monitor: Monitor) -> Comparison:
    """Makes and compares both clips. Both use the fast job's files, so that `exact` downloads no second set."""
    fast.model.files(monitor)
    attention = fast.job.attention if fast.model.spec.traits.trained_attention else "auto"
    changes = {"quality": "exact", "attention": attention, "precision": "auto", "name": _clip_name("exact")}
    job = fast.job.model_copy(update=changes)
    exact: Task | Result
    try:
        exact = replace(fast, job=job, plan=make_plan(job, fast.model, runner.machine, read_measurements()))
    except UserError as error:
        exact = Result("failed", error=str(error))
    return run_grid(runner, Grid(("quality",), {"exact": exact, "fast": fast}), monitor)


def _clip_name(quality: str) -> str:
    return f"bench_{{date}}_{{time}}_{quality}"


def _inputs(model: Model) -> dict[str, str]:
    """A prompt, and the images that the model cannot do without."""
    traits = model.spec.traits
    inputs = {"prompt": DEMO_PROMPT if model.vocabulary else PROMPT}
    if traits.needs_first_frame or traits.has_control:
        inputs["image"] = str(FIRST_IMAGE)
    if traits.needs_last_frame:
        inputs["end_image"] = str(LAST_IMAGE)
    return inputs


def _shortened(usual: ResolvedJob, model: Model, own_image: bool) -> dict[str, str | int]:
    """The model's usual size, length and steps, cut down to what a small card makes in minutes."""
    width, height = usual.width, usual.height
    scale = sqrt(WIDTH * HEIGHT / (width * height))
    if scale < 1 and own_image:  # keep the image's aspect ratio
        multiple = model.definition.size_multiple
        width = max(int(width * scale) // multiple, 1) * multiple
        height = max(int(height * scale) // multiple, 1) * multiple
    elif scale < 1:
        width, height = WIDTH, HEIGHT
    return {
        "size": f"{width}x{height}",
        "frames": min(usual.frames, MOST_FRAMES),
        "steps": min(usual.steps, MOST_STEPS),
    }
