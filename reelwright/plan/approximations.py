"""The work that a job leaves out: blocks of attention, and whole steps."""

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

# After the authors' settings for Wan. vsa's checkpoints were trained without a warm-up.
DENSITY = {"sol": 0.2, "sparge": 0.4}
DENSE_SHARE = {"sol": 0.2, "sparge": 0.2, "radial": 0.25, "vsa": 0.0}  # of the steps


@dataclass(frozen=True)
class Approximations:
    sparsity: Sparsity | None = None
    cache: StepCache | None = None
    notices: tuple[str, ...] = ()

    def describe(self) -> list[str]:
        parts = []
        if sparse := self.sparsity:
            amount = f"decay {sparse.decay:g}" if sparse.mode == "radial" else f"density {sparse.density:g}"
            parts.append(
                f"{sparse.mode} at {amount} (dense steps {sparse.dense_steps}, dense layers {sparse.dense_layers})"
            )
        if self.cache:
            parts.append(f"{self.cache.name} at threshold {self.cache.rule.threshold:g}")
        return parts


def approximations_of(job: ResolvedJob, model: Model, backends: Backends) -> Approximations:
    sparsity = _sparsity(job, model, backends.sparse) if backends.sparse else None
    is_turbo, notices = job.quality == "turbo", []
    wants_cache = is_turbo and not is_few_step(job) if job.cache == "auto" else job.cache != "none"
    cache = _cache(job, model) if wants_cache else None
    if wants_cache and not cache:
        lack = f"{model.id} has no constants for {'a step cache' if job.cache == 'auto' else job.cache}"
        way_out = 'Fit those of magcache with "python -m tools.calibrate"'
        if job.cache != "auto":
            raise UserError(f"cache: {lack}. {way_out}, or use --cache auto.")
        notices.append(f"{lack}, so every step runs. {way_out}.")
    if is_turbo and is_few_step(job):
        notices.append('quality "turbo" adds neither sparsity nor a cache to a job of so few steps.')
    dense = not sparsity and "attention is dense"
    idle = {
        "density": dense or (backends.sparse == "radial" and "radial follows radial_decay"),
        "radial_decay": backends.sparse != "radial" and "attention is not radial",
        "dense_steps": dense,
        "dense_layers": dense,
        "cache_threshold": not cache and "no step cache runs",
    }
    notices += [f"{key} has no effect: {why}." for key, why in idle.items() if why and getattr(job, key) is not None]
    return Approximations(sparsity, cache, tuple(notices))


def _sparsity(job: ResolvedJob, model: Model, mode: str) -> Sparsity:
    config = model.config
    if config.dim // config.heads > WIDEST_HEAD:
        raise UserError(f'Attention "{mode}" takes heads up to {WIDEST_HEAD} wide, unlike {model.id}\'s. Use "sdpa".')
    if mode == "vsa" and (job.dense_steps or job.dense_layers):
        raise UserError(f'{model.id} was trained with "vsa" throughout. Leave out dense_steps and dense_layers.')
    steps = round(DENSE_SHARE[mode] * job.steps) if job.dense_steps is None else job.dense_steps
    layers = int(mode != "vsa" and config.layers > 1) if job.dense_layers is None else job.dense_layers
    for key, dense, count in (("steps", steps, job.steps), ("layers", layers, config.layers)):
        if dense >= count:
            raise UserError(f'dense_{key} {dense} leaves "{mode}" none of the {count} {key}. Make it smaller.')
    usual = config.vsa_density if mode == "vsa" else DENSITY.get(mode, Sparsity.density)
    return Sparsity(mode, job.density or usual, job.radial_decay or Sparsity.decay, steps, layers)


def _cache(job: ResolvedJob, model: Model) -> StepCache | None:
    constants = constants_of(model)
    tea, mag = constants.teacache, constants.magcache
    if job.image or job.continue_from:
        mag = constants.magcache_from_image or mag
    if mag and job.cache != "teacache":
        ratios = resampled(mag.conditional, job.steps), resampled(mag.unconditional, job.steps)
        return StepCache(MagCache(job.cache_threshold or mag.threshold, mag.most_skips, ratios), _retained(job, mag))
    if tea and job.cache != "magcache":
        first = phases_of(job)[0].steps[0].index
        exempt = frozenset(range(first, first + tea.first_steps))
        return StepCache(TeaCache(job.cache_threshold or tea.threshold, tea.coefficients), exempt)
    return None


def _retained(job: ResolvedJob, constants: MagConstants) -> frozenset[int]:
    retained = []
    for expert, phases in groupby(phases_of(job), lambda phase: phase.expert):
        steps = [step.index for phase in phases for step in phase.steps]
        is_whole = constants.computes_high_noise and expert == 0
        retained += steps if is_whole else steps[: int(round(constants.retention * len(steps), 6))]
    return frozenset(retained)
