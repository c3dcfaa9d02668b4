"""The render pipeline: condition, denoise and decode, one window after another."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from models.family import Files
from models.runtime import Denoising, Sampling
from reelwright.catalogue.model import Model
from reelwright.job.options import ResolvedJob
from reelwright.job.values import MAX_SEED
from reelwright.plan.planner import Plan
from reelwright.plan.schedule import Window, levels_of, phases_of, windows_of
from reelwright.plan.time_estimate import record_times
from reelwright.render.accuracy_check import AccuracyCheck
from reelwright.render.budget import Budget
from reelwright.render.distributed import DistributedTransformers
from reelwright.render.encoders import Encoders
from reelwright.render.facts import Facts
from reelwright.render.imports import has_libraries, import_libraries
from reelwright.render.inputs import InputMedia
from reelwright.render.model_cache import ModelCache
from reelwright.render.progress import Progress
from reelwright.render.resume import Denoised, ResumeStore
from reelwright.render.sink import FrameSink
from reelwright.render.transformers import Transformers
from shared.errors import UserError
from shared.media.colour import matched
from shared.monitor import Monitor
from shared.sampling.phases import Phase


def render(
    job: ResolvedJob,
    model: Model,
    files: Files,
    plan: Plan,
    models: ModelCache,
    monitor: Monitor,
    sink: FrameSink,
    later_prompts: Iterable[str] = (),
) -> Facts:
    """Makes the job's video, and writes each frame to `sink` as soon as it is decoded.

    `later_prompts` are those that later windows, shots and jobs will need. They may be encoded with this job's.
    """
    windows = windows_of(job)
    phases = phases_of(job)
    first_step = phases[0].steps[0].index

    with monitor.timed("import"):
        runtime = model.spec.runtime(files)
    with monitor.timed("condition"):
        media = InputMedia(job)
        recent_frames = deque(media.continued_frames(), maxlen=job.overlap)  # the next window continues from these
    recent_latents: Tensor | None = None  # the same frames as they were denoised
    saved = ResumeStore(job, model.spec, files, monitor)
    progress = Progress(len(windows), range(first_step, job.steps), monitor)
    budget = Budget(plan, models.device, monitor)
    encoders = Encoders(runtime, files, models, budget, monitor)
    transformers_class = DistributedTransformers if plan.machine.ranks else Transformers
    transformers = transformers_class(runtime, files, phases, models, budget, monitor)
    accuracy = AccuracyCheck(job, model, runtime, transformers.paths.values(), monitor)
    # If an earlier job's accuracy check changed the precision, switch now.
    # Otherwise `make_room_for` would free the blocks that are still loaded in that precision.
    with monitor.timed("check"):
        budget.plan = accuracy.recall(budget.plan)
    with monitor.timed("setup"):
        _reset_peak_vram(models.device)

    def load_while_importing() -> None:
        with monitor.timed("import"), transformers.loading_ahead():
            import_libraries(model.family)

    @monitor.timed("condition")
    def condition(window: Window) -> Denoising:
        """Encodes the window's prompts, images and videos, and draws its noise."""
        inputs = media.for_window(window, np.stack(recent_frames) if window.lead else None, recent_latents)
        transformers.make_room_for(phases[0].expert)
        images = runtime.prompt_images(inputs)
        texts = [encoders.encode_text(prompt, later_prompts, images) for prompt in _prompts(job, window, phases)]
        with monitor.timed("check"), budget.enforced():
            budget.plan = accuracy.check(budget.plan, texts[0])
        progress.prepare_previews(encoders)
        return runtime.begin(inputs, texts, _sampling(job, window, first_step, budget.plan), encoders)

    def denoise(window: Window, phase: Phase, denoiser: Denoising) -> None:
        """Takes the phase's remaining steps, and saves the state from time to time."""

        def report() -> None:
            progress.report(window, denoiser.step)

        def after_step(estimate: Tensor) -> None:
            saved.save_state_if_due(window, denoiser)
            progress.preview(estimate)
            report()

        transformers.denoise(phase, denoiser, report, after_step)

    sparse_tallies: list[list[int]] = []
    skipped_steps: list[int] = []
    with closing(media):
        if not has_libraries():
            budget.retry_on_oom(load_while_importing)
        for window in windows:
            latents, state = saved.load(window)
            if latents is None:
                denoiser = budget.retry_on_oom(partial(condition, window))
                if state:
                    saved.resume(window, denoiser, state)
                for phase in phases:
                    if denoiser.step <= phase.steps[-1].index:
                        budget.retry_on_oom(partial(denoise, window, phase, denoiser))
                sparse_tallies.append(denoiser.tally)
                skipped_steps += [window.index * job.steps + step for step in sorted(denoiser.skipped)]
                latents = Denoised(denoiser.latents, denoiser.sound_latents)
                saved.save_latents(window, latents)
                del denoiser, state  # frees the conditioning and the solver's history before decoding
            recent_latents = _last_latents(latents.video, job.overlap // model.definition.frame_multiple)

            if latents.sound is not None:
                with _latents_kept(job):
                    sink.add_sound(encoders.decode_sound(latents.sound))
            if window.index == 0:
                sink.start(_attention_used(budget.plan, transformers.attention_modes, sparse_tallies))
                for frame in recent_frames:
                    sink.write(frame)
            with _latents_kept(job), closing(encoders.decode(latents.video)) as decoded:
                new_frames: Iterable[np.ndarray] = islice(decoded, window.lead, None)
                if window.lead:
                    new_frames = matched(new_frames, recent_frames[-1], job.colour_match)
                for frame in new_frames:
                    recent_frames.append(frame)
                    sink.write(frame)

    sink.finish(on_saved=saved.discard)
    if not saved.was_used:  # a resumed job did only part of the work, so its times would mislead
        record_times(budget.plan, monitor.seconds)
    return Facts(
        plan=budget.plan,
        attention=_attention_used(budget.plan, transformers.attention_modes, sparse_tallies),
        density=_density(sparse_tallies),
        skipped_steps=tuple(skipped_steps),
        peak_vram=_peak_vram(models.device),
    )


def _prompts(job: ResolvedJob, window: Window, phases: Sequence[Phase]) -> list[str]:
    """The window's prompt, the negative prompt if CFG or NAG will use it, and the prompt of a driving video."""
    prompts = [window.prompt]
    uses_cfg = any(step.passes > 1 for phase in phases for step in phase.steps)
    if uses_cfg or job.nag_scale != 1:
        prompts.append(job.negative_prompt)
    if job.driving_video:
        prompts.append(job.driving_prompt or "")
    return prompts


def _sampling(job: ResolvedJob, window: Window, first_step: int, plan: Plan) -> Sampling:
    return Sampling(
        levels=levels_of(job),
        seed=(job.seed + window.index) % (MAX_SEED + 1),
        first_step=first_step,
        nag_scale=job.nag_scale,
        cfg_zero_star=job.cfg_zero_star,
        riflex=job.riflex,
        sparsity=plan.workload.approximations.sparsity,
        cache=plan.workload.approximations.cache,
    )


def _last_latents(latents: Tensor, count: int) -> Tensor:
    """A copy of the last `count` frames of latents [C, F, H, W], so that the rest can be freed."""
    return latents[:, max(latents.shape[1] - count, 0) :].clone()


@contextmanager
def _latents_kept(job: ResolvedJob) -> Iterator[None]:
    """Tells the user, if decoding runs out of memory, how to get the clip without denoising it again."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise UserError(
            "The card ran out of memory while decoding. The latents are kept: free some memory and run the same "
            f"job with --seed {job.seed} to decode them."
        ) from error


def _attention_used(plan: Plan, dense_modes: set[str], sparse_tallies: list[list[int]]) -> str:
    """The attention modes that have run, such as "sol+int8", or the planned ones if no step has run."""
    modes = sorted(dense_modes)
    if _density(sparse_tallies):
        modes.insert(0, str(plan.backends.sparse))
    return "+".join(modes) or plan.attention


def _density(sparse_tallies: list[list[int]]) -> float | None:
    """The share of blocks that sparse attention computed, or None if it never ran."""
    computed = sum(computed for computed, _ in sparse_tallies)
    total = sum(total for _, total in sparse_tallies)
    return computed / total if total else None


def _reset_peak_vram(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.init()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)


def _peak_vram(device: torch.device) -> int | None:
    return torch.cuda.max_memory_reserved(device) if device.type == "cuda" else None
