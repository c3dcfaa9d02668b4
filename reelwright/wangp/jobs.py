"""Turns the tasks in one of WanGP's files into jobs."""

from collections.abc import Callable, Sequence
from itertools import product
from pathlib import Path
from typing import Any

from reelwright.job.documents import TooManyJobs, blaming, check_count
from reelwright.job.options import Job, layered
from reelwright.wangp.extras import guidance_keys, name_template
from reelwright.wangp.files import opened
from reelwright.wangp.finetunes import Choice
from reelwright.wangp.finishing import interpolation_keys, upscaling_keys
from reelwright.wangp.inputs import Inputs
from reelwright.wangp.leftovers import report_leftovers
from reelwright.wangp.length import length_keys
from reelwright.wangp.loras import read_loras
from reelwright.wangp.model import choose_model
from reelwright.wangp.options import WangpOptions, from_lset, read_options, upgraded
from reelwright.wangp.phases import read_phases, sampling_keys
from reelwright.wangp.places import Places
from reelwright.wangp.prompts import split_prompts
from reelwright.wangp.report import Finding, Imported, ImportReport
from reelwright.wangp.speed import speed_keys
from shared.errors import UserError

# Job keys, and the WanGP setting that each comes from.
# A file that names no model, such as an .lset, is applied on top of the user's other options.
# Such a file sets one of these keys only if it contains the setting. WanGP's default is not used.
_STATED_BY = {
    "size": "resolution",
    "frames": "video_length",
    "steps": "num_inference_steps",
    "guidance": "guidance_scale",
    "guidance_low": "guidance2_scale",
    "boundary": "switch_threshold",
    "shift": "flow_shift",
    "sampler": "sample_solver",
    "window": "sliding_window_size",
    "overlap": "sliding_window_overlap",
}


def read_jobs(
    path: Path, given: Job | None = None, look_around: bool = True, model_folders: Sequence[str] = ()
) -> list[Imported]:
    """Reads a file into one item for each video, and one for each task that fails.

    The keys of `given` win over the file's.
    With `look_around`, the files that it names are searched for in its folder and in the WanGP installation above,
    and finetunes in `model_folders` too.
    Without it, the only other files that are opened are an archive's members.
    Raises `UserError` if the file as a whole cannot be read.
    """
    places = Places.around(path, model_folders) if look_around else Places(())
    items: list[Imported] = []
    with blaming(path), opened(path, places) as contents:
        check_count(len(contents.tasks))
        for number, task in enumerate(contents.tasks, start=1):
            is_queued = isinstance(task, dict) and "params" in task
            label = f"task {task.get('id', number) if is_queued else number}"
            try:
                settings = task["params"] if is_queued else task
                translated = _Task(settings, path, places, contents.attachment, given or Job())
                items += translated.videos(label, len(items))
            except TooManyJobs:
                raise
            except UserError as error:
                items.append(Imported(label, None, error=str(error)))
    return items


class _Task:
    """One task, translated into the job keys that all its videos share."""

    def __init__(self, task: Any, file: Path, places: Places, attachment: Callable[[str], Path], given: Job) -> None:
        if not isinstance(task, dict):
            raise UserError('Expected an object of settings, like {"model_type": "t2v"}.')
        if task.get("mode"):
            raise UserError(f'It was skipped: "{task["mode"]}" is post-processing. `reelwright finish` does that.')
        self.given = given
        self.report = ImportReport()
        task = from_lset(task) if "loras_mult" in task else task
        self.choice = choice = choose_model(task, file, places.for_models(), given, self.report)
        self.stated = upgraded(task, choice.architecture)
        settings = upgraded(choice.defaults, choice.architecture) | self.stated | _phase_overrides(given)
        self.options = options = read_options(settings)
        if options.image_mode not in (0, 1):
            raise UserError("It was skipped: Reelwright does not inpaint images (image_mode 2).")
        self.inputs = Inputs(options, attachment, given, self.report)
        self.inputs.read(choice.architecture)
        self.keys = _shared_keys(options, choice, self.inputs, places, self.report)
        fps = given.fps or self.keys.get("fps") or choice.architecture.fps
        self.inputs.shorten_source(fps)
        self.keys |= {
            key: files if key == "reference_images" else files[-1] for key, files in self.inputs.files.items()
        }
        if not given.output_fps:
            self.keys |= interpolation_keys(options, fps, self.report)
        base_model = choice.architecture.model if choice.is_named else None
        self.keys |= speed_keys(settings, given.model or base_model, self.report)
        report_leftovers(settings, options, self.report)

    def videos(self, label: str, jobs_so_far: int) -> list[Imported]:
        """One item for each combination of prompt and start image, and for each repeat."""
        options = self.options
        prompts = self._prompts()
        images: Sequence[str | None] = self.inputs.files.get("image") or (None,)
        repeats = options.repeat_generation * (options.batch_size if options.image_mode else 1)
        is_paired = options.multi_images_gen_type == 1
        combinations = max(len(prompts), len(images)) if is_paired else len(prompts) * len(images)
        check_count(jobs_so_far + combinations * repeats)
        if repeats > 1:
            self.report.applied("repeat_generation")
        sizes = {image: self.inputs.size(self.choice.architecture.multiple, image) for image in images}
        upscaling = {image: self._upscaling_keys(size) for image, size in sizes.items()}
        findings = self._findings()
        error = " ".join(self.report.errors) or None
        seed = options.seed if options.seed >= 0 else None
        items = []
        for prompt, image in _paired(prompts, images) if is_paired else product(prompts, images):
            keys = self.keys | prompt | {"image": image, "size": sizes[image]} | upscaling[image]
            items.append(Imported(label, self._job(keys | {"seed": seed}), findings, error))
            if repeats > 1:  # in WanGP only the first repeat has the stated seed, and the others draw their own
                items += [Imported(label, self._job(keys | {"seed": None}), findings, error)] * (repeats - 1)
        return items

    def _upscaling_keys(self, size: str) -> dict[str, Any]:
        if self.given.output_size:
            return {}
        sampled = self.given.size or (size if self._is_used("resolution") else None)
        return upscaling_keys(self.options, sampled, self.report)

    def _job(self, keys: dict[str, Any]) -> Job:
        used = {key: value for key, value in keys.items() if self._is_used(_STATED_BY.get(key))}
        job = layered(used, self.given.given())
        if self.given.continue_from and "continue_from" in keys:  # it may have become a shortened copy
            job["continue_from"] = keys["continue_from"]
        return Job.parse(job)

    def _is_used(self, source: str | None) -> bool:
        """Whether the job takes a value from this WanGP setting. See `_STATED_BY`."""
        return self.choice.is_named or source is None or source in self.stated

    def _findings(self) -> tuple[Finding, ...]:
        """The report, without the settings that the jobs do not use."""
        unused = {source for source in _STATED_BY.values() if not self._is_used(source)}
        return tuple(finding for finding in self.report.findings() if finding.key not in unused)

    def _prompts(self) -> list[dict[str, Any]]:
        """The prompt keys of each video. In the modes that end in W, each prompt belongs to a window of one video."""
        mode = self.options.multi_prompts_gen_type
        prompts = [] if self.given.prompt else split_prompts(self.options.prompt, mode, self.report)
        if not prompts:
            return [{}]
        self.report.applied("prompt")
        if not mode.endswith("W") or not self.choice.architecture.start_letters:
            return [{"prompt": prompt} for prompt in prompts]
        if len(prompts) == 1:
            return [{"prompt": prompts[0]}]
        if "colour_match" in self.keys:  # set only where one window continues from another
            return [{"prompt": prompts[0], "window_prompts": prompts}]
        self.report.changed("prompt", "the video is one window long, so only the first window's prompt is used.")
        return [{"prompt": prompts[0]}]


def _phase_overrides(given: Job) -> dict[str, Any]:
    """The user's options that decide each step's guidance phase, under WanGP's names.

    The boundary and the LoRAs' per-step strengths are computed from them.
    """
    keys = {"num_inference_steps": given.steps, "flow_shift": given.shift, "video_length": given.frames}
    return {key: value for key, value in keys.items() if value is not None}


def _shared_keys(
    options: WangpOptions, choice: Choice, inputs: Inputs, places: Places, report: ImportReport
) -> dict[str, Any]:
    """The job keys that are the same for all of a task's videos."""
    phases = read_phases(options, choice.experts)
    keys = {
        "model": choice.model,
        "model_low": choice.model_low,
        "svi": choice.architecture.is_svi or None,
        "negative_prompt": options.negative_prompt or None,
        "name": name_template(options.output_filename) or None,
        "loras": read_loras(options, choice, phases, places, report) or None,
        **inputs.keys,
        **length_keys(options, choice.architecture, inputs, report),
        **sampling_keys(options, phases, report),
        **guidance_keys(options, report),
    }
    if keys.get("keep_source") and choice.is_named:
        # The task states all of its job, so nothing is to come from the record of the video that it continues.
        keys |= {"loras": keys["loras"] or [], "negative_prompt": options.negative_prompt}
    report.applied(*(key for key in ("negative_prompt", "output_filename") if getattr(options, key)))
    if options.seed >= 0:
        report.changed("seed", "it is kept, but noise is drawn on the CPU here, so the video will not be WanGP's.")
    return keys


def _paired(prompts: Sequence[dict[str, Any]], images: Sequence[Any]) -> list[tuple[dict[str, Any], Any]]:
    """Pairs prompts with images in order. The items of the shorter list are repeated evenly."""
    count = max(len(prompts), len(images))
    if count % len(prompts) or count % len(images):
        raise UserError(f"{len(prompts)} prompts cannot be paired with {len(images)} images. Add or remove some.")
    return [(prompts[turn * len(prompts) // count], images[turn * len(images) // count]) for turn in range(count)]
