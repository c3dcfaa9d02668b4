"""The work that a job leaves out to save time: blocks of attention (sparsity), and whole steps (a step cache)."""

import sys
from dataclasses import dataclass
from itertools import groupby

from reelwright.catalogue.model import Model
from reelwright.catalogue.step_cache_constants import MagConstants, constants_of
from reelwright.job.options import ResolvedJob
from reelwright.plan.backends import Backends, is_few_step
from reelwright.plan.schedule import phases_of
from shared.attention.sparse.sparsity import WIDEST_HEAD, Sparsity
from shared.errors import UserError
from shared.sampling.caches import MagCache, StepCache, TeaCache, resampled


@dataclass(frozen=True)
class Approximations:
    """A job's sparse attention and step cache, if it has them."""

    sparsity: Sparsity | None = None
    cache: StepCache | None = None
    notices: tuple[str, ...] = ()

    def describe(self) -> list[str]:
        """A phrase for each approximation in use."""
        phrases = []
        sparse = self.sparsity
        if sparse and sparse.mode == "vdn":
            phrases.append("vdn, with windows of 15 latent frames and linear attention beyond them")
        elif sparse:
            amount = f"decay {sparse.decay:g}" if sparse.mode == "radial" else f"density {sparse.density:g}"
            warm_up = f"dense steps {sparse.dense_steps}, dense layers {sparse.dense_layers}"
            phrases.append(f"{sparse.mode} at {amount} ({warm_up})")
        if self.cache:
            phrases.append(f"{self.cache.name} at threshold {self.cache.rule.threshold:g}")
        return phrases


def approximations_of(job: ResolvedJob, model: Model, backends: Backends) -> Approximations:
    """The approximations that the job names, or that quality "turbo" adds."""
    sparsity = _sparsity(job, model, backends.sparse) if backends.sparse else None
    wants_cache = wants_step_cache(job)
    cache = step_cache_of(job, model) if wants_cache else None

    notices = []
    if wants_cache and not cache:
        fitting = f'Fit those of magcache with "{sys.executable} -m reelwright.calibrate"'
        # That command takes no driving video.
        can_be_fitted = not job.driving_video and not model.spec.traits.is_limited("cache")
        if job.cache != "auto":
            way_out = f"{fitting}, or use --cache auto." if can_be_fitted else "Use --cache auto."
            raise UserError(f"cache: {model.id} has no constants for {job.cache}. {way_out}")
        advice = f" {fitting}." if can_be_fitted else ""
        notices.append(
            f'quality "turbo" finds no constants for a step cache of {model.id}, so every step runs.{advice}'
        )
    return Approximations(sparsity, cache, tuple(notices))


def wants_step_cache(job: ResolvedJob) -> bool:
    """Whether the job names a step cache, or quality "turbo" adds one."""
    if job.cache == "auto":
        return job.quality == "turbo" and not is_few_step(job)
    return job.cache != "none"


def _sparsity(job: ResolvedJob, model: Model, mode: str) -> Sparsity:
    """The settings of a sparse mode: the job's own, and the model's defaults for the rest."""
    traits = model.spec.traits
    if traits.head_width > WIDEST_HEAD:
        raise UserError(f'Attention "{mode}" takes heads up to {WIDEST_HEAD} wide, unlike {model.id}\'s. Use "sdpa".')
    if mode == traits.trained_attention and (job.dense_steps or job.dense_layers):
        raise UserError(f'{model.id} was trained with "{mode}" throughout. Leave out dense_steps and dense_layers.')

    defaults = model.spec.sparse_defaults(mode)
    if defaults.only_steps:
        _check_as_distilled(job, mode, defaults.only_steps)
    dense_steps = round(defaults.dense_share * job.steps_run) if job.dense_steps is None else job.dense_steps
    dense_layers = defaults.dense_layers if job.dense_layers is None else job.dense_layers
    for unit, dense, total in (("steps", dense_steps, job.steps_run), ("layers", dense_layers, traits.layers)):
        if dense >= total:
            raise UserError(f'dense_{unit} {dense} leaves "{mode}" none of the {total} {unit}. Make it smaller.')
    density = job.density or defaults.density
    return Sparsity(mode, density, job.radial_decay or Sparsity.decay, dense_steps, dense_layers)


def _check_as_distilled(job: ResolvedJob, mode: str, steps: int) -> None:
    """Raises `UserError` unless the job runs a mode in the one way that its weights were trained for."""
    if job.steps != steps:
        raise UserError(f'Attention "{mode}" has weights for {steps} steps, not {job.steps}. Use --steps {steps}.')
    if job.density or job.dense_steps or job.dense_layers:
        raise UserError(
            f'Attention "{mode}" was trained with one mask throughout. Leave out dense_steps, dense_layers and density.'
        )


def step_cache_of(job: ResolvedJob, model: Model) -> StepCache | None:
    """The cache that the job names, or else MagCache before TeaCache. None if the model has no constants for it."""
    constants = constants_of(model)
    mag = constants.magcache
    if job.image or job.continue_from:
        mag = constants.magcache_from_image or mag
    if mag and job.cache != "teacache":
        ratios = resampled(mag.conditional, job.steps), resampled(mag.unconditional, job.steps)
        rule = MagCache(job.cache_threshold or mag.threshold, mag.most_skips, ratios)
        return StepCache(rule, _never_skipped(job, mag))

    tea = constants.teacache
    if tea and job.cache != "magcache":
        never_skipped = frozenset(range(job.first_step, job.first_step + tea.first_steps))
        return StepCache(TeaCache(job.cache_threshold or tea.threshold, tea.coefficients), never_skipped)
    return None


def _never_skipped(job: ResolvedJob, constants: MagConstants) -> frozenset[int]:
    """The steps that MagCache may not skip.

    They are the first `retention` fraction of each expert's steps.
    With `computes_high_noise`, they also include every step of the high-noise expert.
    """
    computed = []
    for expert, phases in groupby(phases_of(job), lambda phase: phase.expert):
        steps = [step.index for phase in phases for step in phase.steps]
        if constants.computes_high_noise and expert == 0:
            computed += steps
        else:
            computed += steps[: int(round(constants.retention * len(steps), 6))]
    return frozenset(computed)
