"""Refuses what a job asks of a model that cannot do it at all, by the limits that the model's family states."""

from reelwright.catalogue.model import Model
from reelwright.job.options import ResolvedJob
from shared.attention.modes import REFUSED
from shared.errors import UserError


def check_options(job: ResolvedJob, model: Model) -> None:
    """Raises `UserError` for the first option whose value the model cannot run with."""
    traits = model.spec.traits
    if job.attention in REFUSED and job.attention not in traits.attention_parts:
        raise UserError(
            f'Attention "{job.attention}" is not offered for {model.id}: {REFUSED[job.attention]}. For sparse '
            'attention, choose "sol".'
        )
    for limit in traits.limits:
        if getattr(job, limit.key) not in limit.allowed:
            raise UserError(f"{limit.key}: {model.id} {limit.reason}")


def check_length(job: ResolvedJob, model: Model) -> list[str]:
    """Refuses a clip that is longer than a model of one window can make. Returns a notice if it is unusually short."""
    lengths = model.spec.traits.clip_frames
    if lengths is None or job.frames in lengths:
        return []
    if job.frames < lengths.start:
        return [
            f"{model.id} was trained on clips of {lengths.start} frames or more, so {job.frames} may come out worse."
        ]
    raise UserError(
        f"frames: {model.id} makes {lengths[-1]} frames ({lengths[-1] // job.fps} seconds) at most in one piece, not "
        f"{job.frames}. Ask for fewer, or give several shots, each of which continues the one before."
    )
