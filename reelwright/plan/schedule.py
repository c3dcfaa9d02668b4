"""A job laid out in time, without torch: its frames in windows, and each window's steps in phases."""

from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from reelwright.job.options import ResolvedJob
from shared.errors import UserError
from shared.sampling.levels import Levels, noise_levels
from shared.sampling.phases import Phase, Step

EXPERTS = "high", "low"


@dataclass(frozen=True)
class Window:
    index: int
    start: int  # its first frame's place in the video
    frames: int
    lead: int  # how many of them it takes from the window or the clip before it
    prompt: str


def windows_of(job: ResolvedJob) -> list[Window]:
    if job.continue_from and job.frames <= job.overlap:
        raise UserError(
            f"All {job.frames} frames would be continue_from's own last {job.overlap}. Ask for more frames."
        )
    if job.image and job.end_image and job.frames == 1:
        raise UserError("One frame cannot be both image and end_image. Ask for more frames.")
    prompts = job.window_prompts or (job.prompt,)
    starts = [0] if job.frames <= job.window else range(0, job.frames - job.overlap, job.window - job.overlap)
    return [
        Window(
            index,
            start,
            min(job.window, job.frames - start),
            job.overlap if index or job.continue_from else 0,
            prompts[min(index, len(prompts) - 1)],
        )
        for index, start in enumerate(starts)
    ]


def levels_of(job: ResolvedJob) -> Levels:
    return noise_levels("renoise" if job.sampler == "fastwan" else job.sampler, job.steps, job.shift)


def phases_of(job: ResolvedJob) -> list[Phase]:
    timesteps = levels_of(job).timesteps
    skipping = range(*(_steps_in(share, job) for share in job.skip_span))

    def expert(index: int) -> int:
        return int(job.boundary is not None and timesteps[index] < job.boundary)

    def weights(index: int) -> tuple[int, tuple[tuple[Path, float], ...]]:
        own = (lora for lora in job.loras if lora.expert in (None, EXPERTS[expert(index)]))
        strengths = ((Path(lora.path), lora.strength_at(index, job.steps)) for lora in own)
        return expert(index), tuple(pair for pair in strengths if pair[1])

    def step(index: int) -> Step:
        guidance = job.guidance_low if expert(index) and job.guidance_low is not None else job.guidance
        return Step(index, guidance, job.skip_layers if index in skipping else (), index < job.cfg_zero_steps)

    run = job.steps if job.strength is None else max(_steps_in(job.strength, job), 1)
    return [Phase(*key, tuple(map(step, same))) for key, same in groupby(range(job.steps - run, job.steps), weights)]


def _steps_in(share: float, job: ResolvedJob) -> int:
    return int(round(share * job.steps, 6))  # 0.29 * 100 is a hair below 29
