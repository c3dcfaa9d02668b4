"""Notices about the options that a job gives in vain. `RULES` says, for every job key, when it has no effect.

An option counts as given only if it differs from the model's default. So a video's record, in which every key is filled
in, gets no more notices than the job that made it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from reelwright.catalogue.model import Model
from reelwright.job.files import asked_for, layers_of
from reelwright.job.options import COMMON_TO_SHOTS, Job, ResolvedJob
from reelwright.job.shots import requests_of, unpacked
from reelwright.job.values import NONE
from reelwright.job.wildcards import first_wildcard, prompts_in
from reelwright.plan.approximations import step_cache_of, wants_step_cache
from reelwright.plan.backends import is_few_step, sparse_mode
from reelwright.plan.schedule import levels_of, phases_of, windows_of
from shared.sampling.phases import Phase, Step

_UNPREPARED = {"control": NONE, "invert_mask": False, "grow_mask": 0, "remove_background": NONE}


@dataclass(frozen=True)
class Run:
    """What a job will do, in the terms that the rules ask about."""

    original: Job  # as the user gave it
    job: ResolvedJob
    model: Model

    @cached_property
    def asked(self) -> dict[str, Any]:
        return asked_for(self.original)

    @cached_property
    def usual(self) -> dict[str, Any]:
        """The value that each option has if the job does not give it."""
        defaults = self.model.definition.defaults
        window = defaults.frames or self.job.frames
        if not self.model.spec.traits.has_windows:
            window = max(window, self.job.frames)
        neutral = ResolvedJob.model_construct(fps=self.model.fps, window=window)
        return neutral.given() | _UNPREPARED | defaults.given()

    @cached_property
    def windows(self) -> int:
        return len(windows_of(self.job))

    @cached_property
    def phases(self) -> list[Phase]:
        return phases_of(self.job)

    @property
    def steps(self) -> list[Step]:
        return [step for phase in self.phases for step in phase.steps]

    @property
    def experts(self) -> set[int]:
        """The experts that run: 0 is the only one or the high-noise one, and 1 the low-noise one."""
        return {phase.expert for phase in self.phases}

    @property
    def is_guided(self) -> bool:
        """Whether any step runs a negative pass."""
        return any(step.passes > 1 for step in self.steps)

    @property
    def has_step_cache(self) -> bool:
        return wants_step_cache(self.job) and step_cache_of(self.job, self.model) is not None

    @property
    def adds_sparsity(self) -> bool:
        """Whether attention is sparse although the job names no sparse mode."""
        return self.job.attention == "auto" and sparse_mode(self.job) is not None

    @property
    def counts_time(self) -> bool:
        """Whether the frame rate decides which frames there are."""
        timed = ("video", "continue_from", "control_video", "driving_video", "seconds", "output_fps")
        return any(getattr(job, key) for job in (self.original, self.job, *(self.job.shots or ())) for key in timed)

    @property
    def has_fixed_levels(self) -> bool:
        """Whether the noise levels are the same at any shift."""
        return levels_of(self.job) == levels_of(self.job.model_copy(update={"shift": 2 * self.job.shift}))

    def untaken(self, guidance: float | tuple[float, ...] | None) -> set[float]:
        """The values of a guidance that no step takes."""
        return _values(guidance) - {step.guidance for step in self.steps}

    @property
    def idle_loras(self) -> str:
        """The LoRAs that have a strength which no step takes, in words."""
        taken = {lora for phase in self.phases for lora in phase.loras}
        return ", ".join(
            f'"{Path(lora.path).name}" at {strength:g}'
            for lora in self.job.loras
            for strength in sorted(_values(lora.strength) - {0})
            if (Path(lora.path), strength) not in taken
        )

    @property
    def overridden_presets(self) -> str:
        """The presets of which no option is left, in words."""
        return ", ".join(
            f'"{name}"'
            for name, preset in zip(self.original.presets, layers_of(self.original), strict=False)
            if not preset.loras and not any(self.asked.get(key) == value for key, value in preset.given().items())
        )

    @property
    def models_of_presets(self) -> set[str]:
        return {preset.model.lower() for preset in layers_of(self.original)[:-1] if preset.model}


class Rule(NamedTuple):
    """One case in which an option is unused. `reason` is a format string, which may name `run` and `job`."""

    holds: Callable[[Run], object]
    reason: str
    verdict: str = "has no effect"


IN_PART = "is used only in part"

_ONE_EXPERT = Rule(lambda run: not run.model.definition.has_two_experts, "{run.model.id} has one expert")
_NO_HIGH_STEP = "no step that runs lies above boundary {job.boundary:g}"
_NO_LOW_STEP = "no step lies below boundary {job.boundary:g}"
_UNTAKEN = "some of its values fall on no step that runs"
_UNGUIDED = Rule(lambda run: not run.is_guided, "guidance 1 runs no negative pass")
_NO_JOIN = Rule(lambda run: run.windows == 1 and not run.job.continue_from, "{job.frames} frames make one window")
_CONTROL_IS_OFF = Rule(
    lambda run: run.model.spec.traits.has_control and run.job.control_scale == 0, "control_scale is 0"
)
_NO_MASK = Rule(lambda run: not run.job.control_mask, "there is no control_mask")
_DENSE = Rule(lambda run: not sparse_mode(run.job), "attention is dense")
_TRAINED = Rule(lambda run: run.model.spec.traits.trained_attention, "{run.model.id} is sparse throughout")

# Every job key is listed. One with no rules always acts, or else is refused. The first rule that holds is told.
RULES: dict[str, list[Rule]] = {
    "model": [],
    "model_low": [Rule(lambda run: run.model.definition.has_two_experts and 1 not in run.experts, _NO_LOW_STEP)],
    "preset": [
        Rule(lambda run: run.overridden_presets, "later options override all of {run.overridden_presets}", IN_PART),
        Rule(lambda run: len(run.models_of_presets) > 1, "they name different models, and {job.model} runs", IN_PART),
    ],
    "prompt": [
        Rule(
            lambda run: run.job.window_prompts and run.job.prompt not in run.job.window_prompts,
            "window_prompts take its place, so it only names the file",
        ),
    ],
    "negative_prompt": [
        Rule(
            lambda run: (
                run.asked["negative_prompt"] and not run.is_guided and run.model.spec.traits.is_limited("nag_scale")
            ),
            "{run.model.id} runs no negative pass",
        ),
        Rule(
            lambda run: run.asked["negative_prompt"] and not run.is_guided and run.job.nag_scale == 1,
            "guidance 1 runs no negative pass. A nag_scale above 1 makes it count",
        ),
    ],
    "size": [],
    "frames": [],
    "seconds": [],
    "steps": [],
    "guidance": [
        Rule(lambda run: 0 not in run.experts and run.untaken(run.job.guidance), _NO_HIGH_STEP),
        Rule(lambda run: run.untaken(run.job.guidance), _UNTAKEN, IN_PART),
    ],
    "shift": [Rule(lambda run: run.has_fixed_levels, "{job.sampler} has fixed noise levels at steps {job.steps}")],
    "sampler": [],
    "seed": [],
    "repeat": [],
    "wildcards": [
        Rule(lambda run: run.asked["wildcards"] and not first_wildcard(run.asked), "no prompt holds a wildcard"),
    ],
    "wildcard_folder": [
        Rule(lambda run: not run.asked.get("wildcards"), "wildcards are off"),
        Rule(lambda run: "__" not in "".join(prompts_in(run.asked)), "no prompt names a file, like __colours__"),
    ],
    "image": [_CONTROL_IS_OFF],
    "end_image": [_CONTROL_IS_OFF],
    "video": [Rule(lambda run: run.job.strength == 1, "strength 1 keeps only its shape and length", IN_PART)],
    "strength": [Rule(lambda run: not run.job.video, "there is no video to restyle")],
    "continue_from": [],
    "keep_source": [],
    "shots": [],
    "control_video": [_CONTROL_IS_OFF],
    "control": [Rule(lambda run: not run.job.control_video, "there is no control_video"), _CONTROL_IS_OFF],
    "control_mask": [_CONTROL_IS_OFF],
    "invert_mask": [_NO_MASK, _CONTROL_IS_OFF],
    "grow_mask": [_NO_MASK, _CONTROL_IS_OFF],
    "control_scale": [Rule(lambda run: not run.model.spec.traits.has_control, "the model is not VACE")],
    "reference_images": [_CONTROL_IS_OFF._replace(verdict=IN_PART)],
    "remove_background": [
        Rule(lambda run: not run.job.reference_images, "there are no reference_images"),
        Rule(lambda run: not run.job.cut_out_references, "there is only one reference image"),
    ],
    "driving_video": [],
    "driving_prompt": [Rule(lambda run: not run.job.driving_video, "there is no driving_video")],
    "loras": [Rule(lambda run: run.idle_loras, "no step that runs takes {run.idle_loras}", IN_PART)],
    "guidance_low": [
        _ONE_EXPERT,
        Rule(lambda run: 1 not in run.experts and run.untaken(run.job.guidance_low), _NO_LOW_STEP),
        Rule(lambda run: run.untaken(run.job.guidance_low), _UNTAKEN, IN_PART),
    ],
    "boundary": [
        _ONE_EXPERT,
        Rule(lambda run: 0 not in run.experts, _NO_HIGH_STEP, "leaves out the high-noise expert"),
        Rule(lambda run: 1 not in run.experts, _NO_LOW_STEP, "leaves out the low-noise expert"),
    ],
    "nag_scale": [],
    "cfg_zero_star": [_UNGUIDED],
    "cfg_zero_steps": [],
    "skip_layers": [
        _UNGUIDED,
        Rule(
            lambda run: run.job.skip_layers and not any(step.skip_layers for step in run.steps if step.passes > 1),
            "skip_span holds no step with a negative pass",
        ),
    ],
    "skip_span": [_UNGUIDED, Rule(lambda run: not run.job.skip_layers, "there are no skip_layers")],
    "riflex": [
        Rule(
            lambda run: min(run.job.frames, run.job.window) < run.model.spec.traits.riflex_from,
            "it changes nothing in a window of under {run.model.spec.traits.riflex_from} frames",
        ),
    ],
    "window": [
        Rule(
            lambda run: bool(run.model.spec.traits.clip_frames) and run.asked["window"] != run.job.frames,
            "{run.model.id} makes each shot in one window",
        ),
        Rule(
            lambda run: not run.model.spec.traits.can_continue and run.asked["window"] != run.job.frames,
            "{run.model.id} cannot continue a clip, so it runs in one window",
        ),
        Rule(
            lambda run: run.job.frames < run.job.window and run.job.frames <= run.usual["window"],
            "{job.frames} frames make one window anyway",
        ),
    ],
    "overlap": [_NO_JOIN],
    "window_prompts": [
        Rule(
            lambda run: len(run.job.window_prompts) > run.windows,
            "{job.frames} frames have windows for only the first {run.windows}",
            IN_PART,
        ),
    ],
    "svi": [],
    "colour_match": [_NO_JOIN],
    "fps": [Rule(lambda run: run.job.format == "png" and not run.counts_time, "png frames have no rate")],
    "attention": [],
    "precision": [],
    "quality": [
        Rule(
            lambda run: run.job.quality == "turbo" and is_few_step(run.job),
            '"turbo" adds neither sparsity nor a cache to a job of so few steps',
        ),
        Rule(
            lambda run: run.job.quality == "turbo" and run.job.cache != "auto" and not run.adds_sparsity,
            'the job names its cache, and "turbo" adds sparsity only to a large window with attention "auto"',
        ),
    ],
    "density": [_DENSE, Rule(lambda run: run.job.attention == "radial", "radial follows radial_decay")],
    "radial_decay": [Rule(lambda run: run.job.attention != "radial", "attention is not radial")],
    "dense_steps": [_DENSE, _TRAINED],
    "dense_layers": [_DENSE, _TRAINED],
    "cache": [],
    "cache_threshold": [Rule(lambda run: not run.has_step_cache, "no step cache runs")],
    "output_fps": [
        Rule(lambda run: run.job.output_rate == run.job.fps and not run.job.keep_source, "fps is {job.fps} already")
    ],
    "interpolator": [Rule(lambda run: run.job.output_rate == run.job.fps, "no output_fps asks for another rate")],
    "output_size": [
        Rule(lambda run: run.job.output_size == run.job.size and not run.job.keep_source, "size is {job.size} already")
    ],
    "upscaler": [Rule(lambda run: run.job.output_size in (None, run.job.size), "no output_size asks for another size")],
    "audio": [],
    "metadata": [],
    "format": [],
    "name": [],
}


def unused_notices(original: Job, job: ResolvedJob, model: Model) -> list[str]:
    """A notice for each option of `original` or its presets that does not act, or acts only in part, in `job`."""
    whole = Run(original, job, model)
    if not job.shots:
        return list(_unused_in(whole).values())
    notices = [notice for key, notice in _unused_in(whole).items() if key in COMMON_TO_SHOTS]

    requests = requests_of(original)
    takes = unpacked(job, model.definition.frame_counts)
    unused = [
        _unused_in(Run(Job.parse(request.options | {"preset": None, "loras": take.job.loras}), take.job, model))
        for request, take in zip(requests, takes, strict=True)
    ]
    for key, value in whole.asked.items():
        if key in COMMON_TO_SHOTS or value == whole.usual.get(key):
            continue
        heirs = [own for own, request in zip(unused, requests, strict=True) if request.inherits(key)]
        if heirs and all(key in own for own in heirs):
            notices.append(heirs[0][key])
        elif not heirs and value != takes[0].job.given().get(key) and key != "seed":
            notices.append(f"{key} has no effect: each shot gives its own.")
    for number, (own, request) in enumerate(zip(unused, requests, strict=True), start=1):
        notices += [f"shot {number}: {notice}" for key, notice in own.items() if key in request.own_keys]
    return notices


def _unused_in(run: Run) -> dict[str, str]:
    """The notices about a run's options, by key."""
    notices = {}
    for key, value in run.asked.items():
        if value == run.usual.get(key):
            continue
        if rule := next((rule for rule in RULES[key] if rule.holds(run)), None):
            notices[key] = f"{key} {rule.verdict}: {rule.reason.format(run=run, job=run.job)}."
    return notices


def _values(per_step: float | tuple[float, ...] | None) -> set[float]:
    if per_step is None:
        return set()
    return set(per_step) if isinstance(per_step, tuple) else {per_step}
