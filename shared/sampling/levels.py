"""The noise level of each step of flow matching. It needs no torch, so a plan can know every timestep."""

from dataclasses import dataclass, replace
from math import tan

from shared.errors import UserError

_UNIPC_START = 0.9990000128746033  # 0.999 in fp32
_FULL_RANGE = 0.999  # euler-full's steps run from 1 down to 0.001, both included
_DISTILLED_TIMESTEPS = 1000, 757, 522, 0
_DISTILLED_SHIFT = 8
# TurboDiffusion's rCM schedule. A level is stated as the ratio of noise to signal, or as the angle of that tangent.
_RCM_FIRST_RATIO = {"text": 80, "image": 200}
_RCM_LATER_ANGLES = 1.5, 1.4, 1.0
_BF16_SPACING = 4  # between 512 and 1024


@dataclass(frozen=True)
class Levels:
    """A sampler's schedule. A sigma is a noise level, from 1 (pure noise) down to 0."""

    sampler: str
    sigmas: tuple[float, ...]  # for the solver: one before each step, and a final 0
    timesteps: tuple[float, ...]  # for the model, from 1000 down
    first_noise: float = 1.0  # the standard deviation of the latents before the first step


def noise_levels(sampler: str, steps: int, shift: float) -> Levels:
    """The schedule of a sampler: unipc, dpm++, euler, euler-full, lcm or renoise.

    renoise is for distilled models. Each step predicts the clean latents, and adds fresh noise for the next level.
    lcm takes the same steps, on euler's levels.
    """
    if sampler == "lcm":
        return replace(noise_levels("euler", steps, shift), sampler="renoise")
    if sampler == "renoise":
        timesteps = [_distilled_timestep(step / steps) for step in range(steps)]
        # Each timestep takes the nearest of the 1000 levels that the model was trained on.
        table = [_shifted(level / 1000, _DISTILLED_SHIFT) for level in range(1, 1001)]
        sigmas = [min(table, key=lambda sigma: abs(1000 * sigma - timestep)) for timestep in timesteps]
    else:
        start = _UNIPC_START if sampler == "unipc" else 1.0
        stride = _FULL_RANGE / max(steps - 1, 1) if sampler == "euler-full" else start / steps
        sigmas = [_shifted(start - step * stride, shift) for step in range(steps)]
        # Rounded, so that a level that lies on the boundary between experts is not put below it.
        timesteps = [round(1000 * sigma, 9) for sigma in sigmas]
        if not sampler.startswith("euler"):
            timesteps = [int(timestep) for timestep in timesteps]
    return Levels(sampler, (*sigmas, 0.0), tuple(timesteps))


def rcm_levels(steps: int, from_image: bool) -> Levels:
    """TurboDiffusion's schedule, whose steps are those of renoise. Fewer than four leave out the lowest levels."""
    ratios = [_RCM_FIRST_RATIO["image" if from_image else "text"], *map(tan, _RCM_LATER_ANGLES)]
    if steps > len(ratios):
        raise UserError(
            f'Sampler "rcm" has noise levels for {len(ratios)} steps at most, not {steps}. Use --steps {len(ratios)}.'
        )
    sigmas = [ratio / (1 + ratio) for ratio in ratios[:steps]]
    # TurboDiffusion gives the model its timesteps in bf16.
    timesteps = [_BF16_SPACING * round(1000 * sigma / _BF16_SPACING) for sigma in sigmas]
    return Levels("renoise", (*sigmas, 0.0), tuple(timesteps), first_noise=sigmas[0])


def _shifted(level: float, shift: float) -> float:
    """Moves a level towards 1, so that more of the steps are spent at high noise."""
    return shift * level / (1 + (shift - 1) * level)


def _distilled_timestep(progress: float) -> float:
    """The timestep at this share of the run. The model was distilled for three steps; others are interpolated."""
    index, share = divmod(progress * (len(_DISTILLED_TIMESTEPS) - 1), 1)
    above, below = _DISTILLED_TIMESTEPS[int(index) : int(index) + 2]
    return round(above + share * (below - above))
