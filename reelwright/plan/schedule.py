"""Splits a job's frames into windows, and its denoising steps into phases. Imports no torch."""

from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from reelwright.job.options import ResolvedJob
from reelwright.job.values import EXPERTS, value_at
from shared.errors import UserError
from shared.sampling.levels import Levels, noise_levels, rcm_levels
from shared.sampling.phases import Phase, Step


@dataclass(frozen=True)
class Window:
    """A run of frames that is denoised at once. A long video is a series of overlapping windows."""

    index: int
    start: int  # its first frame's place in the video
    frames: int
    lead: int  # how many of its first frames overlap the previous window, or the clip that is continued
    prompt: str


def windows_of(job: ResolvedJob) -> list[Window]:
    """The job's windows, in order. The last may be shorter."""
    if job.continue_from and job.frames <= job.overlap:
        raise UserError(
            f"All {job.frames} frames would be continue_from's own last {job.overlap}. Ask for more frames."
        )
    if job.image and job.end_image and job.frames == 1:
        raise UserError("One frame cannot be both image and end_image. Ask for more frames.")
    prompts = job.window_prompts or (job.prompt,)
    windows = []
    for index, start in enumerate(job.window_starts):
        frames = min(job.window, job.frames - start)
        lead = job.overlap if index > 0 or job.continue_from else 0
        prompt = prompts[min(index, len(prompts) - 1)]  # the last prompt serves all later windows
        windows.append(Window(index, start, frames, lead, prompt))
    return windows


def levels_of(job: ResolvedJob) -> Levels:
    """The noise level and the timestep of each of the job's steps."""
    if job.sampler == "rcm":
        return rcm_levels(job.steps, from_image=bool(job.image or job.continue_from))
    return noise_levels("renoise" if job.sampler == "fastwan" else job.sampler, job.steps, job.shift)


def phases_of(job: ResolvedJob) -> list[Phase]:
    """The steps that the job runs, grouped so that each phase has one expert and one set of LoRA strengths."""
    timesteps = levels_of(job).timesteps
    skip_start, skip_end = (job.steps_in(share) for share in job.skip_span)

    def expert_at(index: int) -> int:
        is_low_noise = job.boundary is not None and timesteps[index] < job.boundary
        return 1 if is_low_noise else 0

    def weights_at(index: int) -> tuple[int, tuple[tuple[Path, float], ...]]:
        """The expert, and each LoRA that is on with its strength."""
        expert = expert_at(index)
        loras = []
        for lora in job.loras:
            if lora.expert in (None, EXPERTS[expert]) and (strength := lora.strength_at(index, job.steps)):
                loras.append((Path(lora.path), strength))
        return expert, tuple(loras)

    def step_at(index: int) -> Step:
        guidance = job.guidance
        if expert_at(index) == 1 and job.guidance_low is not None:
            guidance = job.guidance_low
        skipped_layers = job.skip_layers if skip_start <= index < skip_end else ()
        is_zeroed = index < job.first_step + job.cfg_zero_steps
        return Step(index, value_at(guidance, index, job.steps), skipped_layers, is_zeroed)

    phases = []
    for (expert, loras), indices in groupby(range(job.first_step, job.steps), weights_at):
        phases.append(Phase(expert, loras, tuple(step_at(index) for index in indices)))
    return phases
